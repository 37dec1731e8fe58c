"""A profile for each kind of provider and engine."""

from gateway.config import Kind
from gateway.upstreams import anthropic, azure, deepseek, engines, gemini, openai
from gateway.upstreams.profile import Profile

PROFILES: dict[Kind, Profile] = {
    "openai": openai.PROFILE,
    "azure": azure.PROFILE,
    "anthropic": anthropic.PROFILE,
    "deepseek": deepseek.PROFILE,
    "gemini": gemini.PROFILE,
    "vllm": engines.VLLM,
    "sglang": engines.SGLANG,
    "llamacpp": engines.LLAMACPP,
}
