# Completion for weightfsctl(1), from its help. Where it offers nothing, bash completes file names.

_weightfsctl() {
    local choices=
    if ((COMP_CWORD == 1)); then
        choices="$(weightfsctl --help | grep -oP '^  \K[a-z]+') --help --version"
    elif [[ ${COMP_WORDS[1]} == run ]] && ((COMP_CWORD > 2)); then
        : # these may be the program's words
    elif [[ $3 == --device ]]; then
        choices="cpu cuda:0"
    elif [[ $2 == -* ]]; then
        choices=$(weightfsctl "${COMP_WORDS[1]}" --help 2>/dev/null | grep -oP '^  (-., )?\K--\S+')
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$2")
}

complete -o default -F _weightfsctl weightfsctl
