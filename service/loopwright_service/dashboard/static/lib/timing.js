// Doing things later, and less often.

export function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/** Runs `work` once the calls have stopped for so long. */
export function debounced(milliseconds, signal, work) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(() => signal.aborted || work(), milliseconds);
  };
}

/** Runs `work` at once, and then once more for all the calls that come while it runs or rests. */
export function throttled(milliseconds, signal, work) {
  let isBusy = false;
  let isWanted = false;
  return async () => {
    isWanted = true;
    if (isBusy) return;
    isBusy = true;
    try {
      while (isWanted && !signal.aborted) {
        isWanted = false;
        await work();
        await pause(milliseconds);
      }
    } finally {
      isBusy = false;
    }
  };
}
