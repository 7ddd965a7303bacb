"""How the formats of fine-tuning files spell the parts of a chat. A new format is new entries here.

Names are compared without letter case, spaces and underscores, so `functionCall` is
`function_call`. Of several keys for one thing, the first that has a value is read.
"""

from dataclasses import dataclass
from functools import lru_cache

Names = tuple[str, ...]


@lru_cache(maxsize=4096)
def plain(name: object) -> str:
    return str(name).strip().lower().replace("_", "").replace(" ", "")


def names(listed: str) -> Names:
    return tuple(map(plain, listed.split()))


# Messages

SPEAKER = names("role from")
CONTENT = names("content value text parts refusal")
REASONING = names("reasoning_content thinking reasoning")
CALLS = names("tool_calls function_call")
IMAGES = names("images image image_url")
MEDIA = frozenset(names("rejected_images audio audios video videos"))

_SPEAKERS = {
    "system": "system",
    "developer": "developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot ai",
    "tool": "tool observation function function_response tool_response ipython environment",
}
ROLES = {name: role for role, listed in _SPEAKERS.items() for name in names(listed)}
# ShareGPT and ms-swift give a call a message of its own, with one of these for its role.
CALLERS = names("function_call tool_call")
# Harmony gives each channel of a turn a message of its own. A call has a recipient.
CHANNELS = {"analysis": "reasoning", "commentary": "text", "final": "text"}
# OLMo writes calls as Python, and lists the tools in a message.
PYTHON_CALLS, OWN_TOOLS = "function_calls", "functions"
# These tie a result to its call, whether or not the template writes them.
LINKS = names("tool_call_id name")


# Blocks of content, and the items of OpenAI's Responses


@dataclass(frozen=True)
class Block:
    # text, json, reasoning, call, result, image or nothing
    means: str
    # The keys that may hold its value
    value: Names = ()


_TEXT = names("text value content")
_BLOCKS = {
    "text input_text output_text summary_text reasoning_text": Block("text", _TEXT),
    "refusal": Block("text", names("refusal")),
    "json": Block("json", names("json")),
    "reasoning thinking reasoning_content": Block(
        "reasoning", (*REASONING, *_TEXT, *names("reasoning_text summary"))
    ),
    "tool_call function_call tool_use": Block("call", _TEXT),
    "tool_result function_call_output function_response": Block(
        "result", names("content output response")
    ),
    "image image_url input_image inline_data": Block("image"),
    "redacted_thinking cache_point": Block("nothing"),
}
# By its `type`. Gemini and Bedrock have none, and use the name as the block's key.
BLOCKS = {name: block for listed, block in _BLOCKS.items() for name in names(listed)}
# A tool's own JSON may have a `type` too, so only these make its result a list of blocks.
TYPED_PARTS = (
    *("text", "input_text", "output_text", "tool_result"),
    *("image", "image_url", "input_image", "audio", "input_audio", "video"),
)
MEDIA_WORDS = names("image audio video file document")
# The keys of an image's part, or of an object within it, that may hold the image
IMAGE_SOURCES = names("bytes base64 data image image_url inline_data source url path value")
MEDIA_TYPES = names("mime_type media_type")
# What a provider is told about an image, and no model sees
IMAGE_HINTS = names("type format detail")


# Tools and calls

CALL_ID = names("call_id tool_use_id tool_call_id id")
ARGUMENTS = names("arguments parameters input args")
# An entry of a list of tools may wrap one definition, or several.
TOOL_WRAPPERS = names("tool_spec function_declarations")
SCHEMAS = names("input_schema parameters_json_schema")
# Hints for a provider's cache, which no model sees
CACHE_HINTS = names("cache_control cache_point")


# Training marks


@dataclass(frozen=True)
class Mark:
    # The value that says "train"
    trained: bool = True
    # Whether it can ask to train what the assistant did not write
    any_speaker: bool = False
    # Whether it may be other than 0 and 1
    weighs: bool = False


_MARKS = {
    "weight loss_weight loss_scale": Mark(weighs=True),  # OpenAI, LLaMA-Factory, ms-swift
    "loss": Mark(),  # ms-swift
    "train training loss_mask": Mark(any_speaker=True),  # Axolotl, verl
    "masked": Mark(trained=False),  # torchtune
}
MARKS = {name: mark for listed, mark in _MARKS.items() for name in names(listed)}
# Axolotl's ranges of characters
RANGES = names("train_detail training_detail")
