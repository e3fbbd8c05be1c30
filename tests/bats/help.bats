#!/usr/bin/env bats
# Each command's help, and that the man page agrees with it. Completion is made from the help.

load helpers

MANUAL=$BATS_TEST_DIRNAME/../../man/weightfsctl.1.scd

commands() {
    weightfsctl --help | grep -oP '^  \K[a-z]+' | sort
}

options_in_help() {
    weightfsctl "$1" --help | grep -oP '^  (-., )?\K--\S+' | sort
}

# options_in_manual HEADING: those that are described between it and the next heading.
options_in_manual() {
    sed -nE "/^$1( |$)/,/^#/p" "$MANUAL" | grep -oP '^(\*-.\*, )?\*\K--[a-z-]+(?=\*)' | sort
}

@test "the man page describes each command, and each of its options once" {
    same "$(commands)" "$(grep -oP '^## \K[a-z]+' "$MANUAL" | sort)"
    local command common
    common=$(options_in_manual "# COMMON OPTIONS")
    for command in $(commands); do
        same "$command: $(options_in_help "$command" | grep -vxFe "$common")" \
            "$command: $(options_in_manual "## $command")"
    done
}

@test "a command's help shows its own options, and an example with those" {
    local command example
    for command in $(commands); do
        run -0 --separate-stderr weightfsctl "$command" --help
        contains "${lines[0]}" "Usage: weightfsctl $command "
        same "$(weightfsctl -h "$command")" "$output"
        example=$(grep -A1 -x Example: <<<"$output" | tail -n 1)
        contains "$example" "  weightfsctl $command "
        # Only options that the help lists.
        same "$(grep -oP ' \K--[a-z-]+' <<<"$example" | grep -vxFe "$(options_in_help "$command")")" ""
    done
    run -0 weightfsctl ls --help
    [[ $output == *--tree* && $output != *--force* ]]
}

@test "a mistake points to the command's own help" {
    run -2 weightfsctl export src
    contains "$output" "weightfsctl export --help"
    run -2 weightfsctl cat --npy --json src w
    contains "$output" "one of --json, --npy and --values" "weightfsctl cat --help"
    run -2 weightfsctl dance --help
    contains "$output" "dance: no such command" "weightfsctl --help"
}
