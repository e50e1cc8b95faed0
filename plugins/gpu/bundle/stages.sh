# What each stage runs. `run` sources this.
# shellcheck shell=bash disable=SC2154

# The names of a Rust program's tests, except those that need a mock driver.
tests_of() { "$1" --list | sed -n 's/: test$//p' | grep -v 'mock_driver::'; }

# in_order REGEX...: sorts lines by the first expression that each matches. The rest come last.
in_order() {
    local lines pattern
    lines=$(cat)
    for pattern in "$@" ''; do grep -E "$pattern" <<< "$lines"; done | awk '!seen[$0]++'
}

# has_modules NAME...: whether python3 has them all, without the seconds that importing takes.
has_modules() {
    python3 -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
        "$@" 2> /dev/null
}

WITH_PACKAGE=(env "PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}")

needs_cuda() { [ "$vendor" = cuda ] || { skip all "it is for CUDA" && false; }; }

stage_probe() {
    check "oxccl info" 4 bin/oxccl info
    local names
    names=$(tests_of bin/driver | grep '^probes::')
    timing=1 check_each 5 "$names" bin/driver --nocapture --exact
}

stage_driver() {
    local names
    names=$(tests_of bin/driver | grep -v '^probes::' | in_order '^memory::' '^flags::' '^order::')
    check_each 10 "$names" bin/driver --nocapture --exact
}

stage_conformance() {
    local gentle=()
    $rehearse && gentle=(--patience 60 --largest 4M)
    check "oxccl plugin check" 15 bin/oxccl plugin check "$plugin" "${gentle[@]}"
}

FAULT_TESTS='^(faults|holds)::'

stage_collectives() {
    # One rank, then threads, then processes, which share a GPU slowly. The long tests come last.
    local names order=(one_rank '^arguments::' threads_of_one two_processes '^(order|factors)::')
    names=$(tests_of bin/devices | grep -Ev "$FAULT_TESTS" | in_order "${order[@]}" '^[^r]')
    check_each 20 "$names" bin/devices --nocapture --exact
}

stage_faults() {
    check_each 15 "$(tests_of bin/devices | grep -E "$FAULT_TESTS")" bin/devices --nocapture --exact
}

stage_c() {
    needs_cuda || return
    # A case that needs more GPUs than the machine has fails as it opens one.
    local program name lacks='cuDevicePrimaryCtxRetain|no GPU [1-3]\b'
    (($(bin/time gpus) < 4)) || lacks=''
    for program in c/*; do
        "$program" > "$scratch/cases" || record FAILED "$program" "it lists no tests"
        for name in $(< "$scratch/cases"); do
            excuse=$lacks check "${program#c/}::$name" 6 \
                env OXCCL_TIMEOUT="$((4 * patience))" "$program" "$name"
        done
    done
}

stage_rate() { timing=1 check "rate of the kernels" 6 bin/rate; }

# The path of NVIDIA's own NCCL: the user's choice, the one that PyTorch installs, or the system's.
find_nccl() {
    if [ -n "${OXCCL_TEST_NCCL:-}" ]; then
        echo "$OXCCL_TEST_NCCL"
    elif ! $rehearse; then
        python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib/libnccl.so.2")' \
            2> /dev/null || echo libnccl.so.2
    fi
}

stage_time() {
    if [ "$vendor" != cuda ]; then
        local perf=(bin/oxccl perf all_reduce --device "$vendor" --np 2 -b 8 -e "$largest" -f 32)
        timing=1 check "2 processes" 30 "${perf[@]}"
        timing=1 check "2 processes, in graphs" 30 "${perf[@]}" -G 2
        return
    fi
    local gpus nccl version shape shapes=("8 threads" "2 threads" "2 processes")
    gpus=$(bin/time gpus) nccl=$(find_nccl)
    ((gpus <= 2)) || shapes+=("$((gpus < 8 ? gpus : 8)) processes")
    for shape in "${shapes[@]}"; do
        timing=1 check "oxccl, $shape" 15 \
            bin/time lib/libnccl.so.2 "${shape% *}" "${shape#* }" "$largest"
    done
    if [ -z "$nccl" ] || ! version=$(bin/time version "$nccl" 2> /dev/null); then
        skip NCCL "there is none; OXCCL_TEST_NCCL names one"
        return
    fi
    # Connecting allocates, which must not happen while another thread's kernel waits.
    local settings=(NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_RUNTIME_CONNECT=0 NCCL_DEBUG=WARN)
    for shape in "${shapes[@]}"; do
        if ((${shape% *} > gpus && version < 23000)); then
            skip "NCCL, $shape" "ranks share a GPU only from 2.30, and this is $version"
        else
            timing=1 check "NCCL, $shape" 15 env "${settings[@]}" \
                bin/time "$nccl" "${shape% *}" "${shape#* }" "$largest"
        fi
    done
}

# Checking 256 MiB takes far longer than timing it, so only the small calls are checked.
stage_host() {
    local ranks small=(-b 8 -e 256K -f 8 -w 100 -n 2000) large=(-b 4M -e 256M -f 8 -n 3 -c 0)
    $rehearse && small=(-b 8 -e 8) large=(-b 4M -e 4M -n 1)
    for ranks in 2 4 8 16; do
        ((ranks == 2 || ranks <= $(nproc))) || break
        timing=1 check "$ranks ranks, small" 5 bin/oxccl perf all_reduce --np "$ranks" "${small[@]}"
        timing=1 check "$ranks ranks, large" 10 bin/oxccl perf all_reduce --np "$ranks" "${large[@]}"
    done
}

stage_arrays() {
    needs_cuda || return
    has_modules numpy pytest || { skip all "python3 lacks numpy or pytest" && return; }
    local library
    for library in driver cupy torch; do
        if [ "$library" = driver ] || { ! $rehearse && has_modules "$library"; }; then
            check "$library" 15 "${WITH_PACKAGE[@]}" OXCCL_TEST_GPU_ARRAYS="$library" \
                PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
                python3 -m pytest -qs -p no:cacheprovider arrays/test_gpu.py::test_calls_on_streams
        else
            skip "$library" "python3 lacks it, or it needs a real GPU"
        fi
    done
}

stage_torch() {
    has_modules torch || { skip all "python3 lacks torch" && return; }
    local device=cuda
    $rehearse && device=cpu
    check "the oxccl backend" 50 "${WITH_PACKAGE[@]}" OXCCL_TEST_SECONDS=$((40 * patience)) \
        python3 on_gpus.py "$device"
}

stage_preload() {
    needs_cuda || return
    if $rehearse || ! has_modules torch; then
        skip all "it needs torch and a real GPU"
        return
    fi
    check_each 25 "$(python3 preload.py --list)" python3 preload.py lib/libnccl.so.2
}

stage_sanitizer() {
    needs_cuda || return
    $rehearse || command -v compute-sanitizer > /dev/null ||
        { skip all "compute-sanitizer is not on PATH" && return; }
    # It may run kernels one at a time, so these are tests in which no kernel waits for another.
    local tool name sanitize waits='a_full_exchange|hundreds_of_flags'
    for tool in memcheck:"$waits|alignment|a_grid" racecheck:"$waits" synccheck:"$waits"; do
        # The plugin tries code for each architecture in turn, so some of its calls fail by design.
        sanitize=(compute-sanitizer --error-exitcode 1 --report-api-errors no --tool "${tool%:*}")
        $rehearse && sanitize=()
        tests_of bin/driver | grep -E "${tool#*:}" > "$scratch/cases" ||
            record FAILED "${tool%:*}" "no test matches ${tool#*:}"
        for name in $(< "$scratch/cases"); do
            check "${tool%:*} $name" 10 "${sanitize[@]}" bin/driver --nocapture --exact "$name"
        done
    done
}
