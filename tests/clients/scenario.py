"""What every client asks, and what the scripted model in tests/it/openai/clients.rs makes of it."""

from pydantic import BaseModel

MODEL = "claude-code"
ASK_WEATHER = "What is the weather in Paris?"
WEATHER = "The tool said: Sunny in Paris"
ASK_PERSON = "Describe Ada."


class Person(BaseModel):
    name: str
    age: int


ADA = Person(name="Ada", age=36)


def get_weather(city: str) -> str:
    """Tells the weather in a city."""
    return f"Sunny in {city}"


def expect(got: object, wanted: object) -> None:
    assert got == wanted, f"got {got!r}, wanted {wanted!r}"
