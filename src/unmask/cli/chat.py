import sys

from typer import Context

from unmask.cli import options
from unmask.cli.terminal import source
from unmask.cli.terminal.piped import piped_text
from unmask.errors import UnmaskError

_KEYS = "Ctrl-C stops an answer, /think and /no_think switch thinking, /new starts afresh, and Ctrl-D or /exit leaves."


def chat(
    command: Context,
    model_argument: options.ModelArgument = None,
    model: options.ModelOption = None,
    revision: options.RevisionOption = None,
    url: source.UrlOption = None,
    api_key: source.KeyOption = None,
    system: source.SystemOption = None,
    max_tokens: source.MaxTokensOption = None,
    temperature: source.TemperatureOption = None,
    reasoning_effort: source.EffortOption = None,
    seed: int | None = None,
    variant: options.VariantOption = None,
    decoding: options.DecodingOption = "auto",
    draft_model: options.DraftModelOption = None,
    denoiser: options.DenoiserOption = None,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    compile: options.CompileOption = False,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = None,
) -> None:
    """Chat, and watch each answer denoise.

    \b
      unmask chat
      unmask chat --system "Answer in French." --temperature 0
      unmask chat --url http://127.0.0.1:8000
    """
    converse(command)


def converse(command: Context) -> None:
    from unmask.cli.terminal.view import View, print_legend, remark

    system = command.params["system"]
    answers = source.open_source(command)
    messages = source.opening(system)
    unsent = ""
    if interactive := sys.stdin.isatty():
        from unmask.cli.terminal.keyboard import Keyboard

        keyboard = Keyboard()
        remark(_KEYS)
        print_legend()
    script = iter(piped_text().split("\n"))

    while (line := keyboard.read(unsent) if interactive else next(script, None)) is not None:
        unsent = ""
        match line.strip():
            case "":
                continue
            case "/exit" | "/quit" | "/bye":
                return
            case "/new" | "/clear":
                messages = source.opening(system)
                remark("A new conversation.")
                continue
            case "/think" | "/no_think" as switch:
                thinks = switch == "/think"
                answers.settings["reasoning_effort"] = "medium" if thinks else "instant"
                remark("It thinks before it answers." if thinks else "It answers at once.")
                continue
            case "/help" | "/?":
                remark(_KEYS)
                continue
        view = View()
        asked = [*messages, {"role": "user", "content": line}]
        try:
            view.show(answers, asked)
        except (KeyboardInterrupt, UnmaskError) as error:
            if not interactive:
                raise
            if isinstance(error, UnmaskError):
                remark(str(error), "red")
                unsent = line
                continue
            remark("Stopped.")
        if view.text:
            messages = [*asked, {"role": "assistant", "content": view.text}]
        remark("")
