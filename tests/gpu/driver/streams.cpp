// Streams, events and graphs: the order in which work runs.
#include "driver.h"

// A full queue holds the host back, as the real one does.
constexpr unsigned QUEUE_LENGTH = 1024;

struct Event : Object {
    Context *context;
    bool timed;
    std::shared_ptr<Work> recorded;
    Graph *capture = nullptr;
};

struct ExecutableGraph : Object {
    std::vector<Action> actions;
};

static thread_local CaptureMode thread_mode = GLOBAL;
static thread_local std::map<uint64_t, Stream *> per_thread_streams;  // By the context's id.

static void perform(Work &work) {
    Context &context = *work.context;
    try {
        if (!context.fault) work.action(context);
    } catch (const ptx::Fault &fault) {
        context.fault = CUresult(fault.cause);
        driver().complaint = fault.message;
        fprintf(stderr, "mock CUDA: %s\n", fault.message.c_str());
    }
    work = {&context, nullptr, {}, true, true, context.nanoseconds};
}

// Runs `goal` and what must come before it, and nothing else.
static void finish(const std::shared_ptr<Work> &goal) {
    std::vector<std::shared_ptr<Work>> waiting{goal};
    while (!waiting.empty()) {
        std::shared_ptr<Work> work = waiting.back();
        if (!work || work->done) {
            waiting.pop_back();
        } else if (work->after.empty()) {
            perform(*work);
        } else {
            waiting.push_back(work->after.back());
            work->after.pop_back();
        }
    }
}

// Work is never ready at the first asking, and always at the second.
static void poll(const std::shared_ptr<Work> &work) {
    if (work && !work->polled) {
        work->polled = true;
        throw Refusal{NOT_READY, ""};
    }
    finish(work);
}

void drain(Context &context) {
    for (Stream *stream : context.streams) finish(stream->last);
}

static void spoil(Graph *capture, CUresult result, const char *reason) {
    if (!capture) return;
    capture->invalidated = true;
    throw Refusal{result, reason};
}

void forbid_during_capture() {
    for (Graph *capture : driver().captures) {
        bool own = capture->thread == &thread_mode;
        bool forbids = own ? capture->mode != RELAXED : capture->mode == GLOBAL && thread_mode == GLOBAL;
        if (forbids && thread_mode != RELAXED)
            spoil(capture, STREAM_CAPTURE_UNSUPPORTED, "not allowed while a stream is being captured");
    }
}

static Stream *new_stream(Context &context, bool blocking) {
    context.streams.push_back(new Stream(&context, blocking));
    return context.streams.back();
}

Stream &stream_of(Stream *handle) {
    uintptr_t number = uintptr_t(handle);  // 0 and 1 are the legacy stream, and 2 is CU_STREAM_PER_THREAD.
    if (number > 2) {
        healthy(*live(handle).context);
        return *handle;
    }
    Context &context = current_context();
    if (number < 2) return context.legacy;
    Stream *&own = per_thread_streams[context.id];
    if (!driver().objects.count(own)) own = new_stream(context, true);
    return *own;
}

static bool take_turns(const Stream &one, const Stream &other) {
    const Stream *legacy = &one.context->legacy;
    return &one == &other || (one.blocking && other.blocking && (&one == legacy || &other == legacy));
}

void enqueue(Stream &stream, Action action) {
    if (stream.capture) {
        require(!stream.capture->invalidated, STREAM_CAPTURE_INVALIDATED, "an earlier call spoiled the capture");
        stream.capture->actions.push_back(action);
        return;
    }
    auto work = std::make_shared<Work>(Work{stream.context, action});
    for (Stream *other : stream.context->streams) {
        if (!take_turns(stream, *other)) continue;
        spoil(other->capture, STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for one that is being captured");
        if (other->last && !other->last->done) work->after.push_back(other->last);
    }
    if (++stream.enqueued % QUEUE_LENGTH == 0) finish(stream.last);
    stream.last = work;
}

static void mark(Stream &stream) {
    enqueue(stream, [](Context &) {});
}

void wait_for(Stream &stream) {
    spoil(stream.capture, STREAM_CAPTURE_UNSUPPORTED, "a stream that is being captured cannot be waited for");
    mark(stream);
    finish(stream.last);
    healthy(*stream.context);
}

EXPORT CUresult cuCtxSynchronize() {
    return api(__func__, [&] {
        for (Stream *stream : current_context().streams) wait_for(*stream);
    });
}

EXPORT CUresult cuStreamCreate(Stream **stream, unsigned flags) {
    return api(__func__, [&] {
        require(flags <= 1, INVALID_VALUE, "unknown flags");
        out(stream) = new_stream(current_context(), flags == 0);
    });
}

EXPORT CUresult cuStreamDestroy_v2(Stream *stream) {
    return api(__func__, [&] { live(stream).destroy(); });  // Its work still runs.
}

EXPORT CUresult cuStreamGetCtx(Stream *stream, Context **context) {
    return api(__func__, [&] { out(context) = stream_of(stream).context; });
}

EXPORT CUresult cuStreamSynchronize(Stream *stream) {
    return api(__func__, [&] { wait_for(stream_of(stream)); });
}

EXPORT CUresult cuStreamQuery(Stream *handle) {
    return api(__func__, [&] {
        Stream &stream = stream_of(handle);
        spoil(stream.capture, STREAM_CAPTURE_UNSUPPORTED, "a stream that is being captured cannot be queried");
        poll(stream.last);
        healthy(*stream.context);
    });
}

EXPORT CUresult cuEventCreate(Event **handle, unsigned flags) {
    return api(__func__, [&] {
        Context &context = current_context();
        Event &event = *(out(handle) = new Event);
        event.context = &context;
        event.timed = !(flags & 2);  // CU_EVENT_DISABLE_TIMING
    });
}

EXPORT CUresult cuEventDestroy_v2(Event *event) {
    return api(__func__, [&] { live(event).destroy(); });
}

EXPORT CUresult cuEventRecord(Event *event, Stream *handle) {
    return api(__func__, [&] {
        Stream &stream = stream_of(handle);
        require(live(event).context == stream.context, INVALID_HANDLE, "the event is of another context");
        mark(stream);
        event->capture = stream.capture;
        event->recorded = stream.capture ? nullptr : stream.last;
    });
}

EXPORT CUresult cuStreamWaitEvent(Stream *handle, Event *event, unsigned) {
    return api(__func__, [&] {
        Stream &stream = stream_of(handle);
        if (driver().captures.count(live(event).capture)) {
            if (&stream == &stream.context->legacy)
                spoil(event->capture, STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
            stream.capture = event->capture;
        } else if (event->recorded) {
            spoil(stream.capture, STREAM_CAPTURE_ISOLATION, "the event was recorded outside the capture");
            mark(stream);
            stream.last->after.push_back(event->recorded);
        }
    });
}

static Event &uncaptured(Event *event) {
    healthy(*live(event).context);
    if (driver().captures.count(event->capture)) spoil(event->capture, CAPTURED_EVENT, "the event is being captured");
    return *event;
}

EXPORT CUresult cuEventSynchronize(Event *event) {
    return api(__func__, [&] {
        forbid_during_capture();
        finish(uncaptured(event).recorded);
        healthy(*event->context);
    });
}

EXPORT CUresult cuEventQuery(Event *event) {
    return api(__func__, [&] {
        forbid_during_capture();
        poll(uncaptured(event).recorded);
        healthy(*event->context);
    });
}

static void elapsed(float *milliseconds, Event *start, Event *end) {
    for (Event *event : {start, end}) {
        require(uncaptured(event).timed && event->recorded, INVALID_HANDLE, "an event is not timed, or not recorded");
        require(event->recorded->done, NOT_READY, "nothing has waited for an event");
    }
    out(milliseconds) = int64_t(end->recorded->finished_at - start->recorded->finished_at) * 1e-6;
}

EXPORT CUresult cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    return api(__func__, [&] { elapsed(milliseconds, start, end); });
}

EXPORT CUresult cuEventElapsedTime_v2(float *milliseconds, Event *start, Event *end) {
    return api(__func__, [&] { elapsed(milliseconds, start, end); });
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(CaptureMode *mode) {
    return api(__func__, [&] { std::swap(out(mode), thread_mode); });
}

EXPORT CUresult cuStreamBeginCapture_v2(Stream *handle, CaptureMode mode) {
    return api(__func__, [&] {
        Stream &stream = stream_of(handle);
        require(&stream != &stream.context->legacy, STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
        require(!stream.capture, ILLEGAL_STATE, "the stream is already being captured");
        Graph &graph = *(stream.capture = new Graph);
        graph.origin = &stream;
        graph.mode = mode;
        graph.thread = &thread_mode;
        driver().captures.insert(&graph);
    });
}

EXPORT CUresult cuStreamIsCapturing(Stream *handle, int *status) {
    return api(__func__, [&] {
        Stream &stream = stream_of(handle);
        for (Stream *other : stream.context->streams)
            require(other == &stream || !other->capture || !take_turns(stream, *other), STREAM_CAPTURE_IMPLICIT,
                    "a blocking stream is being captured");
        out(status) = !stream.capture ? 0 : stream.capture->invalidated ? 2 : 1;
    });
}

EXPORT CUresult cuStreamEndCapture(Stream *handle, Graph **graph) {
    return api(__func__, [&] {
        Stream &stream = stream_of(handle);
        Graph *capture = stream.capture;
        require(capture, ILLEGAL_STATE, "the stream is not being captured");
        require(capture->origin == &stream, STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
        for (Stream *joined : stream.context->streams)
            if (joined->capture == capture) joined->capture = nullptr;
        driver().captures.erase(capture);
        out(graph) = capture->invalidated ? nullptr : capture;
        require(*graph, STREAM_CAPTURE_INVALIDATED, "");
    });
}

EXPORT CUresult cuGraphInstantiateWithFlags(ExecutableGraph **executable, Graph *graph, unsigned long long) {
    return api(__func__, [&] {
        current_context();
        std::vector<Action> &actions = live(graph).actions;
        (out(executable) = new ExecutableGraph)->actions = actions;
    });
}

EXPORT CUresult cuGraphLaunch(ExecutableGraph *executable, Stream *stream) {
    return api(__func__, [&] {
        for (const Action &action : live(executable).actions) enqueue(stream_of(stream), action);
    });
}

EXPORT CUresult cuGraphDestroy(Graph *graph) {
    return api(__func__, [&] { live(graph).destroy(); });
}

EXPORT CUresult cuGraphExecDestroy(ExecutableGraph *executable) {
    return api(__func__, [&] { live(executable).destroy(); });
}
