"""The official Python SDK on Chat Completions."""

import openai
from pydantic import BaseModel
from scenario import ADA, ASK_PERSON, ASK_WEATHER, MODEL, WEATHER, Person, expect, get_weather


class Place(BaseModel):
    city: str


client = openai.OpenAI(max_retries=0)
assert MODEL in [model.id for model in client.models.list()]
expect(client.models.retrieve("claude-code/sonnet").id, "claude-code/sonnet")

messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Write a note."}]
chunks = list(
    client.chat.completions.create(model=MODEL, messages=messages, stream=True, stream_options={"include_usage": True})
)
pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
expect(pieces, ["It is ", "written."])
expect(chunks[-1].usage.total_tokens, 30)

messages += [{"role": "assistant", "content": "".join(pieces)}, {"role": "user", "content": "Read the note."}]
message = client.chat.completions.create(model=MODEL, messages=messages, temperature=0).choices[0].message
expect(message.content, "The tool said: tide at six")

tools = [openai.pydantic_function_tool(Place, name="get_weather")]
messages += [message, {"role": "user", "content": ASK_WEATHER}]
with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
    choice = stream.get_final_completion().choices[0]
expect(choice.finish_reason, "tool_calls")
[call] = choice.message.tool_calls
result = get_weather(call.function.parsed_arguments.city)
messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
message = client.chat.completions.create(model=MODEL, messages=messages, tools=tools).choices[0].message
expect(message.content, WEATHER)

messages += [message, {"role": "user", "content": ASK_PERSON}]
parsed = client.chat.completions.parse(model=MODEL, messages=messages, response_format=Person)
expect(parsed.choices[0].message.parsed, ADA)

try:
    client.chat.completions.create(model="no-such-model", messages=messages)
except openai.NotFoundError as error:
    expect(error.code, "model_not_found")
else:
    raise AssertionError("an unknown model was accepted")
