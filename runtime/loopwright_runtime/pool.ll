; The thread pool: `lw_pool` of kernel.h, on pthreads and futexes. pool.py fills in the machine's parts.
;
; One job runs at a time. Its caller publishes the task, sets @unclaimed, and runs slot 0. Any thread then takes a
; slot by decrementing @unclaimed. The job cannot end while a thread holds a slot, so whoever has one may read the
; job's fields. A caller that finds the pool busy runs all its slots itself.
;
; Once PyTorch is loaded, jobs go to its OpenMP team instead, and our own workers sleep. openmp.py says why.

; GOMP_parallel, which is null until the rest are set; omp_get_thread_num; omp_get_num_threads; torch_get_num_threads.
%Team = type { ptr, ptr, ptr, ptr }
; The task, its closure, the caller's floating-point mode, the number of slots, and the most threads to run them.
%TeamJob = type { ptr, ptr, i64, i32, i32 }

@pool = global { ptr } { ptr @run }

; Set from Python.
@thread_limit = global i32 1
@thread_attributes = global [128 x i8] zeroinitializer, align 16   ; pthread_attr_t
@blocked_signals = global [128 x i8] zeroinitializer, align 16     ; sigset_t
@team = global %Team zeroinitializer
@thread_without_team = global i64 0                                ; pthread_t

; Held by the caller whose job is running, and guards the rest.
@busy = internal global i32 0, align 128
@workers = internal global i32 0
@threads = internal global [$max_threads x i64] zeroinitializer
@avoided_core = internal global i32 -1

; Everything that a worker touches shares one cache line: starting and ending a job each move it once.
@job = internal global [16 x i32] zeroinitializer, align 128
@task = private alias ptr, ptr @job
@closure = private alias ptr, getelementptr (i8, ptr @job, i64 8)
@float_mode = private alias i64, getelementptr (i8, ptr @job, i64 16)
@slots = private alias i32, getelementptr (i8, ptr @job, i64 24)
@unclaimed = private alias i32, getelementptr (i8, ptr @job, i64 28)    ; Workers sleep on this.
@unfinished = private alias i32, getelementptr (i8, ptr @job, i64 32)   ; The caller sleeps on this.
@sleeping_workers = private alias i32, getelementptr (i8, ptr @job, i64 36)
@caller_sleeps = private alias i32, getelementptr (i8, ptr @job, i64 40)

define internal void @run(ptr %pool, ptr %task, ptr %closure, i32 %slots) nounwind {
entry:
  %limit = load atomic i32, ptr @thread_limit monotonic, align 4
  %threads = call i32 @llvm.smin.i32(i32 %slots, i32 %limit)
  %helpers = sub i32 %threads, 1
  %wants_help = icmp sgt i32 %helpers, 0
  br i1 %wants_help, label %lock, label %alone

lock:
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %was_free = icmp eq i32 %was_busy, 0
  br i1 %was_free, label %choose, label %alone

choose:
  %mode = call i64 @get_float_mode()
  %parallel = load atomic ptr, ptr @team acquire, align 8
  %caller = call i64 @pthread_self()
  %excepted = load i64, ptr @thread_without_team
  %has_openmp = icmp ne ptr %parallel, null
  %may_lead = icmp ne i64 %caller, %excepted
  %has_team = and i1 %has_openmp, %may_lead
  br i1 %has_team, label %lead_team, label %publish

lead_team:
  call void @lead_team(ptr %parallel, ptr %task, ptr %closure, i64 %mode, i32 %slots, i32 %threads)
  br label %unlock

publish:
  call void @start_workers(i32 %helpers)
  %others = sub i32 %slots, 1
  store ptr %task, ptr @task
  store ptr %closure, ptr @closure
  store i64 %mode, ptr @float_mode
  store i32 %slots, ptr @slots
  store atomic i32 %others, ptr @unfinished monotonic, align 4
  store atomic i32 %others, ptr @unclaimed seq_cst, align 4
  call void @wake_workers(i32 %helpers)
  call void %task(ptr %closure, i32 0)
  call void @run_unclaimed_slots()
  call void @await_workers()
  br label %unlock

unlock:
  store atomic i32 0, ptr @busy release, align 4
  ret void

alone:
  %slot = phi i32 [0, %entry], [0, %lock], [%next, %run_slot]
  %remains = icmp slt i32 %slot, %slots
  br i1 %remains, label %run_slot, label %done

run_slot:
  call void %task(ptr %closure, i32 %slot)
  %next = add i32 %slot, 1
  br label %alone

done:
  ret void
}

; The whole team always comes, however few the slots: OpenMP would end the threads that a smaller one left out.
define internal void @lead_team(ptr %parallel, ptr %task, ptr %closure, i64 %mode, i32 %slots, i32 %threads) nounwind {
  %job = alloca %TeamJob
  %team_size = alloca i32
  %with_task = insertvalue %TeamJob poison, ptr %task, 0
  %with_closure = insertvalue %TeamJob %with_task, ptr %closure, 1
  %with_mode = insertvalue %TeamJob %with_closure, i64 %mode, 2
  %with_slots = insertvalue %TeamJob %with_mode, i32 %slots, 3
  %whole = insertvalue %TeamJob %with_slots, i32 %threads, 4
  store %TeamJob %whole, ptr %job
  ; Only by asking PyTorch does a new thread learn of `torch.set_num_threads`.
  %functions = load %Team, ptr @team
  %get_team_size = extractvalue %Team %functions, 3
  store i32 1, ptr %team_size
  call i32 %get_team_size(ptr %team_size)
  %size = load i32, ptr %team_size
  call void %parallel(ptr @team_member, ptr %job, i32 %size, i32 0)
  ret void
}

; Member m of n runs the slots m, m + n and so on, and so has the same data in its cache from call to call.
define internal void @team_member(ptr %job) nounwind {
entry:
  %fields = load %TeamJob, ptr %job
  %task = extractvalue %TeamJob %fields, 0
  %closure = extractvalue %TeamJob %fields, 1
  %mode = extractvalue %TeamJob %fields, 2
  %slots = extractvalue %TeamJob %fields, 3
  %most = extractvalue %TeamJob %fields, 4
  %functions = load %Team, ptr @team
  %get_member = extractvalue %Team %functions, 1
  %get_members = extractvalue %Team %functions, 2
  %member = call i32 %get_member()
  %members = call i32 %get_members()
  %step = call i32 @llvm.smin.i32(i32 %members, i32 %most)
  %own_mode = call i64 @get_float_mode()
  %is_wanted = icmp slt i32 %member, %step
  br i1 %is_wanted, label %work, label %done

work:
  %slot = phi i32 [%member, %entry], [%next, %work]
  call void @set_float_mode(i64 %mode)
  call void %task(ptr %closure, i32 %slot)
  call void @set_float_mode(i64 %own_mode)
  %next = add i32 %slot, %step
  %remains = icmp slt i32 %next, %slots
  br i1 %remains, label %work, label %done

done:
  ret void
}

define internal void @run_unclaimed_slots() nounwind {
entry:
  br label %look

look:
  %left = load atomic i32, ptr @unclaimed monotonic, align 4
  %none = icmp eq i32 %left, 0
  br i1 %none, label %done, label %claim

claim:
  %fewer = sub i32 %left, 1
  %exchange = cmpxchg ptr @unclaimed, i32 %left, i32 %fewer acquire monotonic
  %claimed = extractvalue { i32, i1 } %exchange, 1
  br i1 %claimed, label %work, label %look

work:
  %task = load ptr, ptr @task
  %closure = load ptr, ptr @closure
  %slots = load i32, ptr @slots
  %slot = sub i32 %slots, %left
  ; Round and flush as the caller does, or the result's bits would depend on which thread took which part.
  %mode = load i64, ptr @float_mode
  call void @set_float_mode(i64 %mode)
  call void %task(ptr %closure, i32 %slot)
  %unfinished = atomicrmw sub ptr @unfinished, i32 1 seq_cst
  %caller_sleeps = load atomic i32, ptr @caller_sleeps seq_cst, align 4
  %was_last = icmp eq i32 %unfinished, 1
  %is_awaited = icmp ne i32 %caller_sleeps, 0
  %must_wake = and i1 %was_last, %is_awaited
  br i1 %must_wake, label %wake, label %look

wake:
  call void @futex_wake(ptr @unfinished, i32 1)
  br label %look

done:
  ret void
}

define internal ptr @worker(ptr %unused) nounwind {
entry:
  br label %work

work:
  call void @run_unclaimed_slots()
  %has_work = call i1 @spin_until(ptr @unclaimed, i1 false, i64 $worker_spin_nanoseconds)
  br i1 %has_work, label %work, label %sleep

sleep:
  atomicrmw add ptr @sleeping_workers, i32 1 seq_cst
  call void @futex_wait(ptr @unclaimed, i32 0)
  atomicrmw sub ptr @sleeping_workers, i32 1 seq_cst
  br label %work
}

define internal void @await_workers() nounwind {
entry:
  %finished = call i1 @spin_until(ptr @unfinished, i1 true, i64 $caller_spin_nanoseconds)
  br i1 %finished, label %done, label %announce

announce:
  store atomic i32 1, ptr @caller_sleeps seq_cst, align 4
  br label %look

look:
  %unfinished = load atomic i32, ptr @unfinished seq_cst, align 4
  %none = icmp eq i32 %unfinished, 0
  br i1 %none, label %awake, label %sleep

sleep:
  call void @futex_wait(ptr @unfinished, i32 %unfinished)
  br label %look

awake:
  store atomic i32 0, ptr @caller_sleeps monotonic, align 4
  br label %done

done:
  ret void
}

; Wake as many sleepers as it takes to have that many workers awake.
define internal void @wake_workers(i32 %wanted) nounwind {
entry:
  %workers = load i32, ptr @workers
  %sleeping = load atomic i32, ptr @sleeping_workers seq_cst, align 4
  %awake = sub i32 %workers, %sleeping
  %lacking = sub i32 %wanted, %awake
  %must_wake = icmp sgt i32 %lacking, 0
  br i1 %must_wake, label %wake, label %done

wake:
  call void @futex_wake(ptr @unclaimed, i32 %lacking)
  br label %done

done:
  ret void
}

; Start threads until there are that many. If the system refuses one, the caller takes its slots.
define internal void @start_workers(i32 %wanted) nounwind {
entry:
  %saved_signals = alloca [128 x i8], align 16
  br label %count

count:
  %workers = load i32, ptr @workers
  %lacking = icmp slt i32 %workers, %wanted
  br i1 %lacking, label %start, label %place

start:
  %thread = getelementptr i64, ptr @threads, i32 %workers
  call i32 @pthread_sigmask(i32 $sig_setmask, ptr @blocked_signals, ptr %saved_signals)
  %error = call i32 @pthread_create(ptr %thread, ptr @thread_attributes, ptr @worker, ptr null)
  call i32 @pthread_sigmask(i32 $sig_setmask, ptr %saved_signals, ptr null)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %record, label %place

record:
  %more = add i32 %workers, 1
  store i32 %more, ptr @workers
  store i32 -1, ptr @avoided_core
  br label %count

place:
  call void @keep_workers_off_this_core()
  ret void
}

; Linux likes to wake a thread on its waker's core, where the two would take turns while another core idles.
; So workers get the caller's affinity, less the caller's core. That costs system calls only when the caller has moved.
define internal void @keep_workers_off_this_core() nounwind {
entry:
  %mask = alloca i1024, align 16   ; cpu_set_t
  %core = call i32 @sched_getcpu()
  %avoided = load i32, ptr @avoided_core
  %moved = icmp ne i32 %core, %avoided
  %fits = icmp ult i32 %core, 1024
  %must_place = and i1 %moved, %fits
  br i1 %must_place, label %ask, label %done

ask:
  store i32 %core, ptr @avoided_core
  %error = call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %known = icmp eq i32 %error, 0
  br i1 %known, label %exclude, label %done

exclude:
  %byte_index = lshr i32 %core, 3
  %bit_index = and i32 %core, 7
  %wide_bit = shl i32 1, %bit_index
  %bit = trunc i32 %wide_bit to i8
  %other_bits = xor i8 %bit, -1
  %byte = getelementptr i8, ptr %mask, i32 %byte_index
  atomicrmw and ptr %byte, i8 %other_bits monotonic
  %workers = load i32, ptr @workers
  br label %each

each:
  %index = phi i32 [0, %exclude], [%next, %place]
  %remains = icmp slt i32 %index, %workers
  br i1 %remains, label %place, label %done

place:
  %entry_address = getelementptr i64, ptr @threads, i32 %index
  %thread = load i64, ptr %entry_address
  ; A caller pinned to one core leaves an empty mask, which is refused: the workers then stay as they are.
  call i32 @pthread_setaffinity_np(i64 %thread, i64 128, ptr %mask)
  %next = add i32 %index, 1
  br label %each

done:
  ret void
}

; In a forked child, whose only thread is the one that forked.
define void @forget_workers() nounwind {
  store [16 x i32] zeroinitializer, ptr @job
  store i32 0, ptr @workers
  store i32 0, ptr @busy
  ret void
}

; Watch a word until it is zero, or until it is not. False if the time runs out first.
define internal i1 @spin_until(ptr %word, i1 %wants_zero, i64 %nanoseconds) nounwind {
entry:
  br label %look

look:
  %turn = phi i32 [1, %entry], [%next_turn, %pause], [1, %clock]
  %deadline = phi i64 [-1, %entry], [%deadline, %pause], [%earliest, %clock]
  %value = load atomic i32, ptr %word acquire, align 4
  %is_zero = icmp eq i32 %value, 0
  %arrived = icmp eq i1 %is_zero, %wants_zero
  br i1 %arrived, label %done, label %pause

pause:
  call void @pause()
  %next_turn = add i32 %turn, 1
  %keep_looking = icmp ult i32 %turn, 32
  br i1 %keep_looking, label %look, label %clock

clock:
  %now = call i64 @now()
  %from_now = add i64 %now, %nanoseconds
  %earliest = call i64 @llvm.umin.i64(i64 %deadline, i64 %from_now)
  %in_time = icmp ult i64 %now, %earliest
  br i1 %in_time, label %look, label %done

done:
  ret i1 %arrived
}

define internal i64 @now() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time)   ; CLOCK_MONOTONIC
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %fraction = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}

define internal void @futex_wait(ptr %word, i32 %expected) nounwind {
  call i64 (i64, ...) @syscall(i64 $sys_futex, ptr %word, i64 128, i32 %expected, ptr null)   ; FUTEX_WAIT_PRIVATE
  ret void
}

define internal void @futex_wake(ptr %word, i32 %count) nounwind {
  call i64 (i64, ...) @syscall(i64 $sys_futex, ptr %word, i64 129, i32 %count)   ; FUTEX_WAKE_PRIVATE
  ret void
}

$machine_functions

declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i64 @pthread_self()
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_getcpu()
declare i64 @syscall(i64, ...)
