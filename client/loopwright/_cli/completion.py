"""Completion in shells. Each press of the tab key starts the program, so this imports as little as `--help` does."""

from typing import Final, Literal, TypeAlias

from typer.completion import completion_init, get_completion_script  # type: ignore[attr-defined]

Shell: TypeAlias = Literal["bash", "zsh", "fish"]

# Typer's own takes the words as bash has split them, which is also at the colons of `lib:softmax` and `cuda:sm_90`.
_BASH: Final = """\
_loopwright() {
    local line=${COMP_LINE:0:COMP_POINT} words
    read -ra words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    local last=$((${#words[@]} - 1))
    COMPREPLY=($(COMP_WORDS=$line COMP_CWORD=$last _LOOPWRIGHT_COMPLETE=complete_bash "$1"))
    [[ ${words[last]} == *:* && $COMP_WORDBREAKS == *:* ]] && COMPREPLY=("${COMPREPLY[@]#*:}")
    return 0
}
complete -o default -F _loopwright loopwright"""

completion_init()


def script(shell: Shell) -> str:
    if shell == "bash":
        return _BASH
    return get_completion_script(prog_name="loopwright", complete_var="_LOOPWRIGHT_COMPLETE", shell=shell)


def library_names() -> list[str]:
    from loopwright_runtime import library

    return list(library.names())


def operators(incomplete: str) -> list[str]:
    """Where there are none, the shell offers files."""
    from loopwright_runtime.library import PREFIX

    return [PREFIX + name for name in library_names()] if incomplete.startswith(PREFIX) else []


def targets() -> list[str]:
    from loopwright_runtime.host import TARGET_NAMES

    return list(TARGET_NAMES)
