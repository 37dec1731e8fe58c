"""OpenAI's Responses API."""

import time
from itertools import count

from loadgen.provider.calls import Json
from loadgen.provider.replies.answer import TOOL_ARGUMENTS, Answer, named


class ResponsesReply:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._sequence = count()
        self._created = int(time.time())
        self._status = "incomplete" if answer.stop == "length" else "completed"
        self._place = {"item_id": f"msg_{answer.id}", "output_index": 0, "content_index": 0}

    def whole(self) -> Json:
        output = [self._message(self._status, [_text(self._answer.text)])] if self._answer.tokens else []
        if self._answer.stop == "tool_use":
            output.append(self._function_call("completed", TOOL_ARGUMENTS))
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._response(self._status, output) | {"incomplete_details": details, "usage": self._usage()}

    def opening(self) -> bytes:
        started = self._response("in_progress", [])
        events = self._event("created", response=started) + self._event("in_progress", response=started)
        if self._answer.tokens:
            events += self._event("output_item.added", output_index=0, item=self._message("in_progress", []))
            events += self._event("content_part.added", **self._place, part=_text(""))
        return events

    def delta(self, text: str) -> bytes:
        return self._event("output_text.delta", **self._place, delta=text, logprobs=[])

    def closing(self) -> bytes:
        whole, text, events = self.whole(), self._answer.text, b""
        for index, item in enumerate(whole["output"]):
            if item["type"] == "message":
                events += self._event("output_text.done", **self._place, text=text, logprobs=[])
                events += self._event("content_part.done", **self._place, part=_text(text))
            else:
                place = {"item_id": item["id"], "output_index": index}
                events += self._event(
                    "output_item.added", output_index=index, item=self._function_call("in_progress", "")
                )
                events += self._event("function_call_arguments.delta", **place, delta=TOOL_ARGUMENTS)
                events += self._event(
                    "function_call_arguments.done", **place, name=item["name"], arguments=TOOL_ARGUMENTS
                )
            events += self._event("output_item.done", output_index=index, item=item)
        return events + self._event(self._status, response=whole)

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named(f"response.{name}", sequence_number=next(self._sequence), **fields)

    def _response(self, status: str, output: list[Json]) -> Json:
        return {
            "id": f"resp_{self._answer.id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._answer.call.model,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": None,
        }

    def _message(self, status: str, content: list[Json]) -> Json:
        return {
            "id": self._place["item_id"],
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _function_call(self, status: str, arguments: str) -> Json:
        return {
            "id": f"fc_{self._answer.id}",
            "type": "function_call",
            "call_id": f"call_{self._answer.id}",
            "name": self._answer.tool,
            "arguments": arguments,
            "status": status,
        }

    def _usage(self) -> Json:
        usage, settings = self._answer.usage, self._answer.settings
        totals: Json = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }
        details: Json = {"cached_tokens": usage.read_tokens}
        if settings.dialect in ("plain", "openai-breakpoints"):
            details["cache_write_tokens"] = usage.write_tokens
            details["cache_write_tokens_details"] = {
                "ttl_30m_tokens": usage.write_tokens - usage.long_write_tokens,
                "ttl_12h_tokens": usage.long_write_tokens,
            }
        return totals | {"input_tokens_details": details} if settings.report_cache else totals


def _text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}
