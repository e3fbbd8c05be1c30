# Completion for weightfsctl(1). Where it offers nothing, bash completes file names.

_weightfsctl() {
    local choices=
    if ((COMP_CWORD == 1)); then
        choices="bench cat check diff evict export fetch load ls pack run stats status unpack --help --version"
    elif [[ ${COMP_WORDS[1]} == run ]]; then
        ((COMP_CWORD > 2)) || choices="--verbose -o"
    elif [[ $3 == --device ]]; then
        choices="cpu cuda:0"
    elif [[ $2 == -* ]]; then
        case ${COMP_WORDS[1]} in
        bench) choices="--cold --device --runs -o" ;;
        cat) choices="--npy --values" ;;
        check) choices="--hashes --values -o" ;;
        diff) choices="--raw --strip-prefix" ;;
        export) choices="--force --shard-size" ;;
        stats) choices="--raw" ;;
        evict) choices="--all --device" ;;
        load) choices="--device" ;;
        status) choices="--check" ;;
        unpack) choices="--keep-going" ;;
        ls) choices="--tree" ;;
        esac
        choices+=" --json"
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$2")
}

complete -o default -F _weightfsctl weightfsctl
