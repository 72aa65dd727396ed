"""Adds a stream's events up to the reply that they stand for."""


def add_up_chat(events):
    choices = {}
    for part in (part for event in events for part in event["choices"]):
        blank = {"index": part["index"], "message": {}, "logprobs": None, "finish_reason": None}
        choice = choices.setdefault(part["index"], blank)
        assert choice["finish_reason"] is None, "an event came after the finish reason"
        part = dict(part)
        for key, value in part.pop("delta").items():
            if key == "tool_calls":
                _add_up_calls(choice["message"].setdefault(key, []), value)
            elif value is None:
                choice["message"].setdefault(key, None)
            else:
                choice["message"][key] = (choice["message"].get(key) or "") + value
        if logprobs := part.pop("logprobs"):
            choice["logprobs"] = choice["logprobs"] or {"content": [], "refusal": None}
            choice["logprobs"]["content"] += logprobs["content"]
        for key in part.keys() & choice.keys() & {"token_ids", "response_token_ids"}:
            part[key] = choice[key] + part[key]
        choice |= part
    return [choices[index] for index in sorted(choices)]


def _add_up_calls(calls, deltas):
    for delta in deltas:
        if delta["index"] == len(calls):
            first = {"id": delta["id"], "type": delta["type"]}
            calls.append({**first, "function": dict(delta["function"])})
        else:
            assert (delta.keys(), delta["function"].keys()) == (
                {"index", "function"},
                {"arguments"},
            )
            calls[delta["index"]]["function"]["arguments"] += delta["function"]["arguments"]


def add_up_completion(events):
    choices = {}
    for part in (part for event in events for part in event["choices"]):
        before = choices.get(part["index"])
        choices[part["index"]] = part if before is None else _join(before, part)
    return [choices[index] for index in sorted(choices)]


def add_up_increments(events):
    """Of `/generate` with `incremental_streaming_output`."""
    total = events[0]
    for event in events[1:]:
        total = _join(total, event)
    return total


def _join(before, after):
    """Lists and `text` grow. Everything else is replaced."""
    joined = dict(after)
    for key, value in before.items():
        if isinstance(value, list) or key == "text":
            joined[key] = value + after[key]
        elif isinstance(value, dict):
            joined[key] = _join(value, after[key])
    return joined


def without_varying(response):
    """A GenerateResponse less what differs from one run to the next."""
    varying = ("id", "e2e_latency", "cached_tokens")
    meta = {key: value for key, value in response["meta_info"].items() if key not in varying}
    return {**response, "meta_info": meta}
