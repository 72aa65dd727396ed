"""Where the model's tokenizer, template and formats come from."""

from dataclasses import dataclass

from tokenway.options import option

MODEL = "Model"


@dataclass
class ModelFlags:
    model_path: str | None = option(None, MODEL, "folder or hub name of the model")
    tokenizer_path: str | None = option(
        None, MODEL, "folder or hub name; else --model-path, else what the worker reports"
    )
    strict_model_names: bool = option(
        False, MODEL, "answer an unknown model name with a 404, even where one model is served"
    )
    chat_template: str | None = option(
        None, MODEL, "a template to use in place of the model's", metavar="FILE"
    )
    tool_call_parser: str | None = option(
        None, MODEL, "the format of its tool calls; else learned from the template", metavar="NAME"
    )
    reasoning_parser: str | None = option(
        None, MODEL, "the format of its reasoning; else learned from the template", metavar="NAME"
    )
