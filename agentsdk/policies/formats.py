"""How each family of models writes its tool calls and its thinking. This file is only data."""

from dataclasses import dataclass

from agentsdk.tools.calls import CallForm, Tags

THINK = ("<think>", "</think>")
_NAME = r"""(?P<name>[^][\s<>(){}"`]+)"""


@dataclass(frozen=True)
class Format:
    sign: str
    """A policy has this format if its chat template holds this text."""
    calls: tuple[CallForm, ...] = ()
    thinking: tuple[str, str] | None = None
    markup: str | None = None
    """A regular expression for the headers inside a reply, which are not part of its text."""
    stops: tuple[str, ...] = ()
    """Tokens that end a reply, beside the one that the template closes a turn with."""
    call_id: tuple[str, str] | None = None
    """A regular expression for the ids that the template needs, and how to make one."""


# Every policy may write these, whatever its template: Qwen's XML, Hermes and ToolRL JSON, Llama 3.
COMMON = Format(
    "",
    calls=(
        CallForm(
            r"<tool_call>(?=\s*<function=)",
            r"<function=(?P<name>[^<>\n]*)>",
            Tags(r"<parameter=(?P<key>[^<>\n]*)>\n?", r"\n?</parameter>", "</function>"),
            "</tool_call>",
        ),
        CallForm("<tool_call>", end="</tool_call>"),
    ),
    thinking=THINK,
)
# With no tag around it, JSON is a call only if it begins as one: {"name": "Ada"} may be an answer.
BARE_CALL = CallForm(
    r'(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type":\s*"function",\s*)?'
    r'"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
)

FORMATS = {
    "GLM, Laguna": Format(
        "<arg_key>",
        calls=(
            CallForm(
                r"<tool_call>(?!\s*[\[{<])",
                _NAME,
                Tags(
                    r"<arg_key>(?P<key>[^<>]*)</arg_key>\s*<arg_value>",
                    "</arg_value>",
                    "(?=</tool_call>)",
                ),
                "</tool_call>",
            ),
        ),
        stops=("<|user|>", "<|observation|>"),
    ),
    "DeepSeek V3, R1": Format(
        "<｜tool▁call▁begin｜>",
        calls=(
            CallForm(
                r"<｜tool▁calls▁begin｜>\s*(?:<｜tool▁call▁begin｜>)?|<｜tool▁call▁begin｜>",
                rf"(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\s*```json)",
                end=r"<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?",
            ),
        ),
    ),
    "DeepSeek V4": Format(
        "｜DSML｜",
        calls=(
            CallForm(
                r"<｜DSML｜ ?\w*calls>",
                r'<｜DSML｜ ?invoke name="(?P<name>[^"]*)">',
                Tags(
                    r'<｜DSML｜ ?parameter name="(?P<key>[^"]*)"(?: string="(?P<string>\w+)")?>',
                    "</｜DSML｜ ?parameter>",
                    "</｜DSML｜ ?invoke>",
                ),
                r"</｜DSML｜ ?\w*calls>",
            ),
        ),
    ),
    "Kimi K2": Format(
        "<|tool_call_argument_begin|>",
        calls=(
            CallForm(
                r"<\|tool_calls_section_begin\|>\s*(?:<\|tool_call_begin\|>)?|<\|tool_call_begin\|>",
                r"(?P<id>(?:functions\.)?(?P<name>[\w.-]+):\d+)\s*<\|tool_call_argument_begin\|>",
                end=r"<\|tool_call_end\|>\s*(?:<\|tool_calls_section_end\|>)?",
            ),
        ),
        call_id=(r".+:\d+", "functions.{name}:{index}"),
    ),
    "gpt-oss": Format(
        "<|channel|>analysis",
        calls=(
            CallForm(
                r"(?:\A|(?<=<\|start\|>assistant)|<\|channel\|>\w+) to=",
                r"(?:functions\.)?(?P<name>[\w.-]++)[^{\n]{0,80}?<\|message\|>",
                end=r"(?=<\|(?:call|end)\|>)",
            ),
        ),
        thinking=("<|channel|>analysis<|message|>", "<|end|>"),
        markup=r"<\|start\|>\w*|<\|channel\|>\w*|<\|(?:message|end|call|return)\|>",
        stops=("<|call|>",),
    ),
    "Gemma 4": Format(
        "<|tool_call>",
        calls=(CallForm(r"<\|tool_call>", f"call:{_NAME}", "literal", r"<tool_call\|>"),),
        thinking=("<|channel>thought", "<channel|>"),
        stops=("<|tool_response>",),
    ),
    "Mistral": Format(
        "[INST]",
        calls=(
            CallForm(
                r"\[TOOL_CALLS\](?!\s*\[\s*\{)", rf"{_NAME}(?:\[CALL_ID\](?P<id>\w+))?\[ARGS\]"
            ),
            CallForm(r"\[TOOL_CALLS\]"),
        ),
        thinking=("[THINK]", "[/THINK]"),
        call_id=("[a-zA-Z0-9]{9}", "{index:09d}"),
    ),
    "OLMo 3": Format(
        "<function_calls>",
        calls=(CallForm("<function_calls>", rf"{_NAME}(?=\()", "keywords", "</function_calls>"),),
    ),
    "LFM2": Format(
        "<|tool_call_start|>",
        calls=(
            CallForm(
                r"<\|tool_call_start\|>\s*\[?",
                rf"{_NAME}(?=\()",
                "keywords",
                r"<\|tool_call_end\|>",
            ),
        ),
    ),
    "Inkling": Format(
        "<|content_invoke_tool_json|>",
        calls=(
            CallForm(
                r"(?:(?:\A|<\|message_model\|>)[\w.-]*)?<\|content_invoke_tool_json\|>",
                end=r"<\|end_message\|>",
            ),
        ),
        thinking=("<|content_thinking|>", "<|end_message|>"),
        markup=r"<\|(?:message_model|content_text|end_message)\|>",
        stops=("<|content_model_end_sampling|>",),
    ),
    "Muse": Format(
        "<atem:invoke",
        calls=(
            CallForm(
                "<atem:function_calls>",
                r'<atem:invoke name="(?P<name>[^"]*)">',
                Tags(
                    r'<atem:parameter name="(?P<key>[^"]*)">', "</atem:parameter>", "</atem:invoke>"
                ),
                "</atem:function_calls>",
            ),
        ),
        thinking=(" to=self<|message|>", "<|eom|>"),
        markup=r"<\|start\|>\w*|(?: to=[^\s<]+)?<\|message\|>|<\|eom\|>",
    ),
}


def formats_of(chat_template: str) -> list[Format]:
    return [*(each for each in FORMATS.values() if each.sign in chat_template), COMMON]
