"""The names that --field and --kind accept. Imports nothing, so options can be checked early."""

ROLES = (
    "text",
    "id",
    "messages",
    "tools",
    "system",
    "history",
    "prompt",
    "input",
    "completion",
    "chosen",
    "rejected",
    "label",
)
BODY_ROLES = ("messages", "prompt", "completion", "chosen", "rejected")
KINDS = ("auto", "text", "completion", "chat", "preference")
