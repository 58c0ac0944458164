"""The rules by which real servers refuse a request, each with its source. The model server applies them all.

A rule that goes by a model's name or a header always applies. The others apply to the server that the request's
path stands for: see `ModelServer.env_of`. Each gives the error's message, or nothing.
"""

import json
import re
from dataclasses import dataclass


@dataclass
class Asked:
    server: str
    route: str
    model: str
    body: dict
    headers: dict

    @property
    def is_chat(self):
        return self.route == "/v1/chat/completions"

    @property
    def is_messages(self):
        return self.route == "/v1/messages"

    @property
    def is_gemini(self):
        return self.is_chat and (self.server == "gemini" or self.model.startswith("gemini-"))

    def turns(self, role):
        return [each for each in self.body.get("messages", ()) if each.get("role") == role]


def no_tools_with_reasoning_in_chat(asked):
    """https://github.com/BerriAI/litellm/pull/34569, and for GPT-6 https://github.com/genkit-ai/genkit/pull/6303"""
    if asked.is_chat and re.match(r"gpt-(5\.6|6)", asked.model):
        effort = asked.body.get("reasoning_effort")
        if effort == "none" and "astra" in asked.model:
            return "Unsupported value: 'reasoning_effort' does not support 'none' with this model."
        if asked.body.get("tools") and effort != "none":
            return (
                f"Function tools with reasoning_effort are not supported for {asked.model} in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
            )
    return None


def no_older_fields_for_gpt_6(asked):
    """https://github.com/bolna-ai/bolna/pull/1019 and https://github.com/BerriAI/litellm/pull/39631"""
    if asked.model.startswith("gpt-6"):
        if "max_tokens" in asked.body:
            return (
                "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            )
        if asked.body.get("temperature", 1) != 1:
            return "Unsupported parameter: 'temperature' is not supported with this model."
    return None


def no_images_in_chat_results(asked):
    """openai/types/chat/chat_completion_tool_message_param.py in OpenAI's SDK"""
    results = [each["content"] for each in asked.turns("tool") if isinstance(each.get("content"), list)]
    if asked.is_chat and any(part.get("type") != "text" for content in results for part in content):
        return "A message with the role 'tool' can hold only text."
    return None


def no_sampling_at_anthropic(asked):
    """https://developersdigest.tech/blog/claude-api-version-2026-10-21-sdk-migration, and the SDK's types"""
    version = asked.body.get("anthropic_version") or asked.headers.get("anthropic-version", "")
    if asked.is_messages and version == "2026-10-21":
        for name in {"temperature", "top_p", "top_k"} & asked.body.keys():
            return f"{name}: Extra inputs are not permitted"
    return None


def four_cache_markers_at_most(asked):
    """https://docs.spring.io/spring-ai/reference/integrations/models/anthropic/prompt-caching.html"""
    if asked.is_messages and (count := json.dumps(asked.body).count('"cache_control": {')) > 4:
        return f"A maximum of 4 blocks with cache_control may be provided. Found {count}."
    return None


def adaptive_thinking_from_claude_4_6(asked):
    """https://docs.aws.amazon.com/bedrock/latest/userguide/claude-messages-adaptive-thinking.html"""
    is_adaptive = (asked.body.get("thinking") or {}).get("type") == "adaptive"
    if asked.is_messages and is_adaptive and re.search(r"claude-(opus|sonnet)-4-5", asked.model):
        return "adaptive thinking is not supported on this model"
    return None


def no_unknown_fields_at_gemini(asked):
    """https://github.com/liliMozi/openhanako/issues/2494 and https://github.com/Vali-98/ChatterUI/issues/227"""
    if asked.is_gemini:
        for name in sorted({"prompt_cache_key", "seed", "store", "reasoning"} & asked.body.keys()):
            return f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.'
    return None


def signed_calls_at_gemini(asked):
    """https://discuss.ai.google.dev/t/109823"""
    calls = [each["tool_calls"][0] for each in asked.turns("assistant") if each.get("tool_calls")]
    if asked.is_gemini and not all(
        "thought_signature" in json.dumps(call.get("extra_content")) for call in calls
    ):
        return "Function call is missing a thought_signature in functionCall parts."
    return None


def reasoning_comes_back_to_deepseek(asked):
    """https://github.com/earendil-works/pi/issues/3636 and https://github.com/NousResearch/hermes-agent/pull/15228"""
    is_deepseek = asked.is_chat and (asked.server == "deepseek" or asked.model.startswith("deepseek-v4"))
    if is_deepseek and not all("reasoning_content" in each for each in asked.turns("assistant")):
        return "The `reasoning_content` in the thinking mode must be passed back to the API."
    return None


def no_cache_key_for_others_on_azure(asked):
    """https://github.com/earendil-works/pi/issues/9645"""
    if asked.server == "azure" and not asked.model.startswith("gpt-"):
        for name in sorted({"prompt_cache_key", "thinking"} & asked.body.keys()):
            return f"Unrecognized request argument supplied: {name}"
    return None


RULES = (
    no_tools_with_reasoning_in_chat,
    no_older_fields_for_gpt_6,
    no_images_in_chat_results,
    no_sampling_at_anthropic,
    four_cache_markers_at_most,
    adaptive_thinking_from_claude_4_6,
    no_unknown_fields_at_gemini,
    signed_calls_at_gemini,
    reasoning_comes_back_to_deepseek,
    no_cache_key_for_others_on_azure,
)


def refusal(asked):
    """The body of the 400 that the request draws, if any. Gemini's is a list."""
    for message in filter(None, (rule(asked) for rule in RULES)):
        body = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        return [body] if asked.is_gemini else body
    return None
