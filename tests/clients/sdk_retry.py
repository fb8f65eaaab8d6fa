"""The official Python SDK times out and retries by itself."""

import openai
from scenario import MODEL, expect


def announce(request):
    if request.headers["x-stainless-retry-count"] != "0":
        print("retrying", flush=True)


http = openai.DefaultHttpxClient(event_hooks={"request": [announce]})
client = openai.OpenAI(timeout=2, max_retries=20, http_client=http)
reply = client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "Count."}])
expect(reply.choices[0].message.content, "Counted.")
