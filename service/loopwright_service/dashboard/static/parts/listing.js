// A list that the service keeps up to date, for whichever filters and page are chosen.

import { h, update } from "../lib/dom.js";
import { follow } from "../lib/stream.js";
import { failed, loading } from "./states.js";

/** `show(path, render)` leaves the present rows in place until the new ones come. */
export function liveList(signal) {
  const element = h("div", { class: "card flush" }, loading());
  let following;

  function show(path, render) {
    following?.abort();
    following = new AbortController();
    let hasArrived = false;
    follow(path, AbortSignal.any([signal, following.signal]), {
      onEvent(_, page) {
        update(element, render(page));
        if (!hasArrived) scrollTo(0, 0);
        hasArrived = true;
      },
      onError: (error) => (hasArrived && error.mayPass) || update(element, failed(error)),
    });
  }

  return { element, show };
}
