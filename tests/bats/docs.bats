#!/usr/bin/env bats
# The documents keep their word.

load helpers

@test "every promise has a test of the same name" {
    local promises promise
    # shellcheck disable=SC2016  # Markdown's backticks
    mapfile -t promises < <(sed -n 's/^| `\([^`]*\)` |.*/\1/p' "$TOP"/{SECURITY,docs/semantics}.md)
    ((${#promises[@]} > 30))
    for promise in "${promises[@]}"; do
        grep -rqF --include '*.py' --include '*.bats' \
            -e "def test_$promise(" -e "@test \"$promise\"" "$TOP/tests" ||
            same "no test" "$promise"
    done
}
