"""The `llm` command."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

from scenario import ADA, ASK_PERSON, ASK_WEATHER, MODEL, WEATHER, Person, expect, get_weather

settings = Path.home() / "llm"
settings.mkdir()
os.environ["LLM_USER_PATH"] = str(settings)
(settings / "extra-openai-models.yaml").write_text(f"""
- model_id: {MODEL}
  model_name: {MODEL}
  api_base: {os.environ["OPENAI_BASE_URL"]}
  api_key_name: moorage
  supports_tools: true
  supports_schema: true
""")


def llm(*arguments):
    command = [sys.executable, "-m", "llm", *arguments]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


llm("keys", "set", "moorage", "--value", os.environ.pop("OPENAI_API_KEY"))
expect(llm("-m", MODEL, "one"), "Turn 1: one")
expect(llm("-c", "--functions", inspect.getsource(get_weather), ASK_WEATHER), WEATHER)
expect(Person.model_validate_json(llm("-c", "--no-stream", "--schema", "name, age int", ASK_PERSON)), ADA)
