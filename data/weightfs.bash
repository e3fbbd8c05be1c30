# Completion for weightfs(1). Where it offers nothing, bash completes file names.

_weightfs() {
    local line=${COMP_LINE:0:COMP_POINT} word=$2 choices=
    if [[ $line =~ \ -o\ *([^ ]*,)?(([a-z_]+)=)?[^\ ,=]*$ ]]; then
        case ${BASH_REMATCH[3]} in
        '') choices="allow_other copy= gpu_limit= gpu_other host_limit= io= keep= numa= pin
            preload refresh= socket= threads= verbose" ;;
        copy) choices="auto staged mapped" ;;
        io) choices="auto buffered direct" ;;
        numa) choices="disabled distribute isolate numactl mirror" ;;
        esac
        compopt -o nospace 2>/dev/null
    elif [[ $word == -* ]]; then
        choices="-f -o --help --serve --version"
    fi
    # Bash breaks words at "=" but not at ",", so what precedes the last comma has to be kept.
    local last=${word##*,}
    mapfile -t COMPREPLY < <(compgen -P "${word%"$last"}" -W "$choices" -- "$last")
}

complete -o default -F _weightfs weightfs
