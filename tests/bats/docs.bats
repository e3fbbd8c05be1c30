#!/usr/bin/env bats
# The documents keep their word.

load helpers

@test "every promise names a test that exists" {
    local promises promise
    # The last cell of each row of a table whose last column is "Test".
    mapfile -t promises < <(awk -F ' [|] ' '
        !/^[|]/ { table = 0 }
        table && !/^[|] ---/ { gsub(/^`|` [|]$/, "", $NF); print $NF }
        / [|] Test [|]$/ { table = 1 }' "$TOP"/{SECURITY,docs/semantics}.md)
    ((${#promises[@]} > 80))
    for promise in "${promises[@]}"; do
        grep -rqF --include '*.py' --include '*.bats' \
            -e "def test_$promise(" -e "@test \"$promise\"" "$TOP/tests" ||
            same "no test" "$promise"
    done
}

# prose PAGE: the page without its blocks of code.
prose() {
    awk '/^```/ { fenced = !fenced; next } !fenced' "$1"
}

# anchors PAGE: the anchors that GitHub makes of its headings.
anchors() {
    prose "$1" | sed -nE '/^#+ / { s/^#+ //; s/[^[:alnum:] _-]//g; s/ /-/g; s/.*/\L&/p }'
}

# links PAGE: the targets of its relative links.
links() {
    prose "$1" | grep -oP '\]\(\K(?!\w+://)[^)]+'
}

@test "every link leads to a file and a heading that exist, and every page has a link to it" {
    local pages page link target reached=()
    mapfile -t pages < <(find "$TOP"/*.md "$TOP/docs" -name '*.md')
    for page in "${pages[@]}"; do
        for link in $(links "$page"); do
            target=${page%/*}/${link%%#*}
            [[ $link != '#'* ]] || target=$page
            [[ -e $target ]] || same "no file" "$page: $link"
            [[ $link != *'#'* ]] || grep -qxF -e "${link#*#}" <(anchors "$target") ||
                same "no heading" "$page: $link"
            [[ $target == "$page" ]] || reached+=("$target")
        done
    done
    contains "$(realpath "$TOP/README.md" "${reached[@]}")" "${pages[@]}"
}
