# Runs tests, each in a process of its own with a time limit and a log. `run` sources this.
# shellcheck shell=bash disable=SC2154

# record OUTCOME NAME [DETAIL]: adds a line to the summary.
record() {
    printf '%-8s %-12s %s%s\n' "$1" "$stage" "$2" "${3:+ ($3)}" | tee -a "$out/summary.txt"
}

skip() { record skipped "$1" "$2"; }

# run_stage NAME SECONDS
run_stage() {
    stage=$1 deadline=$((SECONDS + $2 * patience))
    printf '\n== %s, at %d s\n' "$stage" "$SECONDS"
    "stage_$stage"
    wait
}

# check NAME SECONDS COMMAND...: runs one test. These variables may be set for the call:
#   excuse   a regular expression that, if it is in the log, shows that the test cannot run here
#   timing   if it is set, the test runs alone, and its output is printed and kept in timings.txt
check() {
    [[ $1 =~ $only ]] || return 0
    local room=$at_once
    [ -z "${timing:-}" ] || room=1
    while (($(jobs -rp | wc -l) >= room)); do wait -n; done
    if ((SECONDS >= deadline)); then
        record unrun "$1"
    else
        run_test "$@" &
        [ -z "${timing:-}" ] || wait
    fi
}

run_test() {
    local name=$1 limit=$(($2 * patience)) start=$SECONDS status
    local log=$out/logs/$stage-${name//[^A-Za-z0-9_]/.}.log
    shift 2
    ((limit > deadline - SECONDS)) && limit=$((deadline > SECONDS ? deadline - SECONDS : 1))

    # `timeout` leads a process group. Kill the group afterwards too, because a rank that a failed
    # test left behind would keep the GPU busy.
    timeout --kill-after=1 "$limit" "$@" < /dev/null > "$log" 2>&1 &
    local group=$!
    trap 'kill -KILL -- "-$group"; exit' TERM
    # The other ranks of a test that cannot run here would wait until their deadline.
    while [ -n "${excuse:-}" ] && kill -0 "$group" 2> /dev/null; do
        grep -Eqs "$excuse" "$log" && kill "$group" 2> /dev/null
        sleep 0.05
    done
    wait "$group" 2> /dev/null
    status=$?
    kill -KILL -- "-$group" 2> /dev/null

    if [ -n "${timing:-}" ]; then
        { printf '\n## %s\n' "$name" && cat "$log"; } | tee -a "$out/timings.txt"
    fi
    if ((status == 0)); then
        record passed "$name" "$((SECONDS - start)) s"
    elif [ -n "${excuse:-}" ] && grep -Eq "$excuse" "$log"; then
        skip "$name" "$(grep -Eo -m1 "$excuse" "$log" | head -n1)"
    else
        local why="status $status"
        ((status == 124 || status == 137)) && why="not done in $limit s"
        [ -n "${timing:-}" ] || tail -n 20 "$log" | cut -c-200 | sed 's/^/    /'
        record FAILED "$name" "$why"
    fi
}

# check_each SECONDS NAMES COMMAND...: runs COMMAND once for each of the NAMES, as its last word.
check_each() {
    local limit=$1 names=$2 name
    shift 2
    [ -n "$names" ] || record FAILED "$*" "it lists no tests"
    for name in $names; do check "$name" "$limit" "$@" "$name"; done
}

# Prints the count of each outcome in each stage, and then the failures. Fails unless all is well.
summarise() {
    printf '\n== %s, in %d s; results in %s\n' "$vendor" "$SECONDS" "$out"
    awk '!seen[$2]++ { order[++stages] = $2 }
        { count[$2, $1]++ }
        END {
            kinds = split("passed FAILED skipped unrun", kind)
            for (s = 1; s <= stages; s++) {
                line = sprintf("%-12s", order[s])
                for (k = 1; k <= kinds; k++)
                    if (n = count[order[s], kind[k]]) line = line sprintf("  %d %s", n, kind[k])
                print line
            }
        }' "$out/summary.txt"
    [ -s "$out/summary.txt" ] || { echo "no test matches $only" && return 1; }
    grep '^FAILED' "$out/summary.txt"
    if grep -q '^unrun' "$out/summary.txt"; then
        echo "A stage ran out of time: run it alone, with --patience."
    fi
    ! grep -Eq '^(FAILED|unrun)' "$out/summary.txt"
}
