// Runs a kernel plan. Each block takes its own slices through every step of every round, and blocks
// meet only at a step that asks for a barrier. The number of blocks is a power of two.
//
// Steps that may run in any order form a *burst*. The block runs a burst in *passes*, each of which
// has three phases with a barrier after each:
//
// 1. Poll. One warp for each operand finds the operand's address, and polls its flags.
// 2. Work. The warps are shared among the steps that were found ready.
// 3. Signal. One thread for each operand tells the peer.
//
// No thread spins by itself, which on AMD would starve the other threads of its wave.

constexpr u32 WARPS = THREADS / WARP;

// One bit for each step of the kernel plan.
using StepSet = u64;

struct BlockState {
    // By the index of the first operand that uses the FIFO.
    Fifo fifos[KERNEL_OPERANDS];
    // For each operand, as of the latest poll: its address as `load_word` takes it, and for a
    // message, the flag of its packets, the number of its slices, and whether this block reads it
    // in the peer's buffer.
    u64 addresses[KERNEL_OPERANDS];
    u32 packet_flags[KERNEL_OPERANDS];
    u8 slices[KERNEL_OPERANDS];
    bool is_read_in_place[KERNEL_OPERANDS];
    // The latest pass in which each operand, and each step, was not ready.
    u64 operand_blocked[KERNEL_OPERANDS], step_blocked[KERNEL_STEPS];
    // In an exchange, the bytes that each step has moved.
    u64 offsets[KERNEL_STEPS];
    u64 counter, factor, barriers;
    // If the block has found a reason to stop the queue, the address to report. Otherwise 0.
    u64 stop_at;
};

struct Interpreter {
    static constexpr u32 TILE_BYTES = WORD << TILE_BITS;

    const KernelPlan& plan;
    BlockState& shared;
    u64 time = 0, pass = 0, barriers = 0;
    // The operands of the current burst.
    u32 first_operand = 0, end_operand = 0;

    // How many times larger an operand is than one that is not wide, as a power of two.
    INLINE u32 widening(const KernelOperand& operand) const {
        return operand.has(IS_WIDE) ? 3 - plan.element_bytes : 0;
    }

    INLINE bool is_first_use(u32 index) const {
        return index < plan.operand_count && plan.operands[index].has(IS_MESSAGE) &&
               plan.operands[index].first_use == index;
    }

    // Where a step's current round starts.
    INLINE u64 offset(u32 step) const {
        if (plan.is_exchange()) return shared.offsets[step];
        return (time - plan.steps[step].lag) * plan.chunk_bytes;
    }

    INLINE u64 round_bytes(u32 step) const {
        return least(plan.steps[step].bytes - offset(step), plan.chunk_bytes);
    }

    INLINE u64 stamp(const KernelOperand& operand) const {
        const u64 counter = plan.is_exchange() ? 0 : shared.counter;
        return plan.steps[operand.step].stamp + operand.salt + counter;
    }

    // Where the peer reads a send's round in this rank's buffer, or 0 if the round is copied.
    INLINE u64 location(const KernelOperand& send) const {
        const bool is_small = shared.fifos[send.first_use].is_small(round_bytes(send.step));
        return send.address && !is_small ? send.address + offset(send.step) : 0;
    }

    // Calls `work` for each operand of `steps`: on each lane of a warp, or on a single thread.
    template <u32 LANES, class Work> INLINE bool any_operand(StepSet steps, Work work) const {
        return any_thread([&](u32 thread) {
            bool found = false;
            ROLLED for (u32 index = first_operand + thread / LANES; index < end_operand;
                        index += THREADS / LANES) {
                const KernelOperand& operand = plan.operands[index];
                if (steps >> operand.step & 1) found |= work(operand, index, thread % LANES);
            }
            return found;
        });
    }

    INLINE bool note_blocked(const KernelOperand& operand, u32 index) const {
        shared.operand_blocked[index] = shared.step_blocked[operand.step] = pass;
        return true;
    }

    // Phase 1 for one lane. Returns whether the operand is not ready.
    INLINE bool poll(const KernelOperand& operand, u32 index, u32 lane) const {
        const u64 wide = widening(operand) ? WIDE : 0;
        if (!operand.has(IS_MESSAGE)) {
            const u64 passed =
                operand.has(IS_BUFFER) ? offset(operand.step) << widening(operand) : 0;
            if (lane == 0) shared.addresses[index] = (operand.address + passed) | wide;
            return false;
        }
        Fifo& fifo = shared.fifos[operand.first_use];
        const u32 narrow_bytes = round_bytes(operand.step);
        const u32 bytes = narrow_bytes << widening(operand);
        const u32 slices = least(SLICES, narrow_bytes ? (narrow_bytes - 1) / TILE_BYTES + 1 : 1);
        u64 address = fifo.operand(bytes);
        bool is_ready = true, is_read_in_place = false;
        if (block_index() >= slices) {
            // This block has no part in the message, and only counts it.
        } else if (operand.has(IS_TARGET)) {
            is_ready = lane != 0 || fifo.has_room(0);
            if (lane == 0 && location(operand)) {
                address = 0;
                fifo.in_place_end = fifo.count + 1;
            }
        } else {
            Header header;
            is_ready = fifo.poll(lane, bytes, slices, TILE_BITS + widening(operand), header);
            if (header.has_come && header.stamp != stamp(operand)) {
                shared.stop_at = plan.fifo_address(operand);
                is_ready = false;
            } else if (header.has_come && header.location && header.is_withdrawn) {
                // The buffer may not even be mapped any more.
                shared.stop_at = plan.status;
                is_ready = false;
            }
            is_read_in_place = header.location;
            if (is_read_in_place) address = header.location;
        }
        if (lane == 0) {
            shared.addresses[index] = address | wide;
            shared.packet_flags[index] = fifo.packet_flag();
            shared.slices[index] = slices;
            shared.is_read_in_place[index] = is_read_in_place;
        }
        return !is_ready && note_blocked(operand, index);
    }

    // Phase 2 for a thread that is `member` of the `members` that work on a step.
    INLINE void work(u32 index, u32 member, u32 members) const {
        const KernelStep& step = plan.steps[index];
        const u32 first_target = step.first + step.sources;
        if (block_index() == 0) {
            ROLLED for (u32 target = first_target + member; target < step.end();
                        target += members) {
                const KernelOperand& send = plan.operands[target];
                if (!send.has(IS_MESSAGE)) continue;
                shared.fifos[send.first_use].send_header(stamp(send), location(send));
            }
        }
        const u8 action = step.action();
        const u32 divisor = step.has(DIVIDES) ? plan.divisor : 0;
        DataStep data = {shared.addresses + step.first,
                         shared.addresses + first_target,
                         shared.packet_flags + first_target,
                         step.sources,
                         step.targets,
                         round_bytes(index),
                         action,
                         plan.op,
                         u8(step.code & COPIED | plan.traits & SIGNED),
                         plan.element,
                         action == SCALE ? shared.factor : divisor};
        Share share = {member, members, block_index(), block_count(), TILE_BITS};
        if (action == COPY) {
            // A copy is cut by bytes, so a wide copy has larger tiles. It need not even load its
            // source if all of its peers read that in place.
            const u32 wider = widening(plan.operands[step.first]);
            data.bytes <<= wider;
            share.tile_bits += wider;
            u32 skipped = 0;
            ROLLED while (skipped < step.targets && !data.targets[skipped]) skipped++;
            if (skipped == step.targets) return;
        }
        if (share.offset(member) < data.bytes) move_data(data, share);
    }

    // Phase 2. All of the steps run at once, so a block sends to all of its peers together.
    INLINE void work(StepSet ready) const {
        const u32 count = bit_count(ready), teams = least(count, WARPS);
        first_threads(THREADS, [&](u32 thread) {
            const u32 warp = thread / WARP, team = warp % teams;
            const u32 members = (WARPS - team + teams - 1) / teams * WARP;
            StepSet rest = ready;
            ROLLED for (u32 skipped = team;; skipped = teams) {
                ROLLED for (u32 i = 0; i < skipped; i++) rest &= rest - 1;
                if (!rest) return;
                work(lowest_bit(rest), warp / teams * WARP + thread % WARP, members);
            }
        });
    }

    // Whether a peer has stopped while this block was reading its buffer. Its stream may have gone
    // on and changed the buffer, so nothing may be passed on.
    INLINE bool is_withdrawn(StepSet ready) const {
        return any_operand<1>(ready, [&](const KernelOperand& operand, u32 index, u32) {
            if (!operand.has(IS_MESSAGE) || !shared.is_read_in_place[index]) return false;
            if (!load_relaxed(shared.fifos[operand.first_use].withdrawn())) return false;
            shared.stop_at = plan.status;
            return true;
        });
    }

    // Phase 3 for one operand.
    INLINE void signal(const KernelOperand& operand, u32 index) const {
        if (plan.is_exchange() && index == plan.steps[operand.step].first) {
            shared.offsets[operand.step] += plan.chunk_bytes;
        }
        if (!operand.has(IS_MESSAGE)) return;
        Fifo& fifo = shared.fifos[operand.first_use];
        const u32 slices = shared.slices[index];
        const u64 address = shared.addresses[index];
        fifo.report_stall(false);
        if (block_index() >= slices) {
            // The other blocks signal.
        } else if (!operand.has(IS_TARGET)) {
            fifo.finish_reading(plan.fifo_address(operand), least(slices, block_count()));
        } else if (!(address & PACKETS)) {
            fifo.raise_slices(slices);
        }
        fifo.advance();
    }

    // Stops the queue if the host has aborted it or the block has a reason to. Returns whether the
    // queue has stopped. A short wait never comes here, and so never reads the host's memory.
    INLINE bool should_stop() const {
        return any_thread([&](u32 thread) {
            if (thread != 0) return false;
            u64 cause = shared.stop_at;
            if (!cause && load_relaxed(plan.abort())) cause = plan.status;
            if (!cause) return load_relaxed(plan.stopped()) != 0;
            store_relaxed(plan.stopped(), 1);
            release(plan.stopped_at(), cause);
            return true;
        });
    }

    // Follows a pass in which none of `steps` was ready. Returns whether the queue has stopped.
    INLINE bool idle(u32 polls, StepSet steps) const {
        if (polls % POLLS_PER_CHECK == POLLS_PER_CHECK - 1) {
            any_operand<1>(steps, [&](const KernelOperand& operand, u32 index, u32) {
                if (!operand.has(IS_MESSAGE) || !is_polled(operand, index)) return false;
                shared.fifos[operand.first_use].report_stall(shared.operand_blocked[index] == pass);
                return false;
            });
            if (should_stop()) return true;
        }
        pause(polls);
        return false;
    }

    // After the last step, only the first use of each FIFO is polled.
    INLINE bool is_polled(const KernelOperand& operand, u32 index) const {
        return time < plan.end_time || operand.first_use == index;
    }

    // Runs one round of some of `steps`, as soon as any is ready. Returns those, or no step if the
    // queue has stopped.
    INLINE StepSet run_some(StepSet steps) {
        for (u32 polls = 0;; polls++) {
            pass++;
            StepSet ready = steps;
            const auto is_blocked = [&](const KernelOperand& operand, u32 index, u32 lane) {
                return poll(operand, index, lane);
            };
            if (any_operand<WARP>(steps, is_blocked)) {
                // If no step is ready, a faster thread may already have written the next pass.
                ROLLED for (StepSet rest = steps; rest; rest &= rest - 1) {
                    if (shared.step_blocked[lowest_bit(rest)] >= pass) ready ^= rest & (0 - rest);
                }
            }
            if (ready) {
                work(ready);
                if (is_withdrawn(ready) && should_stop()) return 0;
                any_operand<1>(ready, [&](const KernelOperand& operand, u32 index, u32) {
                    signal(operand, index);
                    return false;
                });
                return ready;
            }
            if (idle(polls, steps)) return 0;
        }
    }

    // Waits until every block has come here, and sees what they wrote. Returns false if the queue
    // has stopped.
    INLINE bool meet_blocks() {
        barriers++;
        first_threads(1, [&](u32) {
            fence();
            if (is_last_of(plan.barrier_blocks(), block_count())) {
                release(plan.barriers(), shared.barriers + barriers);
            }
        });
        const auto is_early = [&](u32 thread) {
            return thread == 0 && acquire(plan.barriers()) < shared.barriers + barriers;
        };
        for (u32 polls = 0; any_thread(is_early); polls++) {
            if (idle(polls, 0)) return false;
        }
        return true;
    }

    // The steps of an exchange that have more rounds, and whose FIFO has no earlier such step.
    INLINE StepSet unfinished_transfers() const {
        StepSet unfinished = 0, next = 0;
        ROLLED for (u32 index = 0; index < plan.step_count; index++) {
            const KernelStep& step = plan.steps[index];
            if (shared.offsets[index] > step.bytes) continue;
            // Here the lag names the FIFO's previous step, or else this step.
            if (!(unfinished >> step.lag & 1)) next |= u64(1) << index;
            unfinished |= u64(1) << index;
        }
        return next;
    }

    // Takes the burst that starts at the step `next`, and returns its steps that have a round now.
    INLINE StepSet take_burst(u32& next) {
        StepSet active = 0;
        first_operand = plan.steps[next].first;
        do {
            const KernelStep& step = plan.steps[next];
            const bool has_round = time == step.lag || time > step.lag && offset(next) < step.bytes;
            active |= u64(has_round) << next;
            end_operand = step.end();
        } while (++next < plan.step_count && !plan.steps[next].has(STARTS_BURST));
        return plan.is_exchange() ? unfinished_transfers() : active;
    }

    // Returns false if the queue has stopped.
    INLINE bool run_steps() {
        ROLLED for (time = plan.first_time; time < plan.end_time; time++) {
            ROLLED for (u32 next = 0; next < plan.step_count;) {
                const bool needs_barrier = plan.steps[next].has(AFTER_ALL) && block_count() > 1;
                StepSet pending = take_burst(next);
                if (pending && needs_barrier && !meet_blocks()) return false;
                ROLLED while (pending) {
                    const StepSet ran = run_some(pending);
                    if (!ran) return false;
                    pending = plan.is_exchange() ? unfinished_transfers() : pending ^ ran;
                }
            }
        }
        return true;
    }

    // Waits until the peers have read all that was sent in place, so that later work on the stream
    // may change those buffers. Returns false if the queue has stopped.
    INLINE bool await_readers() {
        first_operand = 0;
        end_operand = plan.operand_count;
        const auto is_unread = [&](const KernelOperand& operand, u32 index, u32 lane) {
            if (!is_first_use(index)) return false;
            const Fifo& fifo = shared.fifos[index];
            return lane < fifo.depth && fifo.awaits_reader(lane) && note_blocked(operand, index);
        };
        for (u32 polls = 0;; polls++) {
            pass++;
            if (!any_operand<WARP>(~StepSet(0), is_unread)) return true;
            if (idle(polls, ~StepSet(0))) return false;
        }
    }

    // Loads what the block keeps of the queue and the FIFOs. Returns false if the queue has
    // stopped.
    INLINE bool start() const {
        return !any_thread([&](u32 thread) {
            if (is_first_use(thread)) {
                shared.fifos[thread].load(plan.fifo_address(plan.operands[thread]));
            }
            if (thread < plan.operand_count) shared.operand_blocked[thread] = 0;
            if (thread < plan.step_count) shared.step_blocked[thread] = shared.offsets[thread] = 0;
            // The last warp has no operand, so its loads do not wait for those above.
            if (thread != THREADS - 1) return false;
            const u64 stopped = load_relaxed(plan.stopped());
            const u64 counter = load_relaxed(plan.counter()) + plan.advance;
            shared.barriers = load_relaxed(plan.barriers());
            shared.counter = counter;
            shared.stop_at = 0;
            shared.factor = plan.factor;
            if (stopped) return true;
            if (plan.factor_address) {
                shared.factor = read_bytes(plan.factor_address, plan.element_bytes).lane<u64>(0);
            }
            if (block_index() == 0 && plan.started[0]) {
                store_relaxed(plan.started[0], plan.started[1] + counter);
            }
            return false;
        });
    }

    // Tells the peers not to trust what they read in this rank's buffers from now on.
    INLINE void withdraw() const {
        first_threads(plan.operand_count, [&](u32 index) {
            if (!is_first_use(index) || !shared.fifos[index].in_place_end) return;
            store_relaxed(shared.fifos[index].withdrawn(), 1);
            fence();
        });
    }

    // The last block to end saves the counts, which every block has read by then.
    INLINE void end() const {
        const bool is_last = any_thread([&](u32 thread) {
            if (is_first_use(thread)) shared.fifos[thread].report_stall(false);
            return thread == THREADS - 1 &&
                   (block_count() == 1 || is_last_of(plan.ended_blocks(), block_count()));
        });
        if (!is_last) return;
        first_threads(THREADS, [&](u32 thread) {
            if (is_first_use(thread)) {
                shared.fifos[thread].save(plan.fifo_address(plan.operands[thread]));
            }
            if (thread != THREADS - 1) return;
            write(plan.counter(), shared.counter);
            if (plan.ended[0]) store_relaxed(plan.ended[0], plan.ended[1]);
        });
    }

    INLINE void run() {
        if (!start()) {
            // If the host stopped the queue, this tells it that a call has been cut short.
            should_stop();
        } else if (run_steps()) {
            // Block 0 has a part in every message.
            const bool awaits = plan.traits & SENDS_IN_PLACE && block_index() == 0;
            if (!awaits || await_readers()) return end();
        }
        withdraw();
        if (plan.hold) hold(plan.hold);
    }
};
