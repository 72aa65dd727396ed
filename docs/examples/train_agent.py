"""Runs a group of episodes through RL sessions, and makes a training batch of their records.

Start `tokenway up`, then: python docs/examples/train_agent.py http://127.0.0.1:30000
"""

import json
import re
import statistics
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai

SUMS = {"What is 2 + 3?": "5", "Add 4 to that.": "9", "Now double it.": "18"}
GROUP_SIZE = 4


def agent(base_url):
    """An ordinary agent: it sends text, and knows nothing of training. Gives its reward."""
    messages, right = [{"role": "system", "content": "Answer in a few words."}], 0
    with openai.OpenAI(base_url=base_url, api_key="none") as client:
        model = client.models.list().data[0].id
        for question, answer in SUMS.items():
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(model=model, messages=messages)
            messages.append(reply.choices[0].message)
            right += answer in re.findall(r"\d+", reply.choices[0].message.content or "")
    return right / len(SUMS)


def call(method, url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def episode(router):
    sampling = {"temperature": 1.0, "top_p": 1.0, "max_new_tokens": 12}
    session = call("POST", f"{router}/sessions", {"sampling_params": sampling})
    url = f"{router}/sessions/{session['session_id']}"
    try:
        reward = agent(session["base_url"])
        trajectories = call("GET", f"{url}/trajectories")["trajectories"]
    finally:
        call("DELETE", url)
    return reward, [one for one in trajectories if not one["superseded"]]


def main(router):
    with ThreadPoolExecutor(GROUP_SIZE) as pool:
        group = list(pool.map(episode, [router] * GROUP_SIZE))
    baseline = statistics.mean(reward for reward, _ in group)
    for reward, trajectories in group:
        for one in trajectories:
            sample = {key: one[key] for key in ("tokens", "loss_mask", "logprobs")}
            sample |= {"weight_versions": one["weight_versions"], "advantage": reward - baseline}
            print(json.dumps(sample))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000")
