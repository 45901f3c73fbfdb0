"""The gadget by which a model asks its user a question."""

from pydantic import BaseModel, Field

from midstream._gadget import Gadget, ask_question


class _Question(BaseModel):
    question: str = Field(description="What to ask.")


AskUser = Gadget(
    name="AskUser",
    description="Ask the user a question and wait for the answer.",
    schema=_Question,
    execute=ask_question,
)
