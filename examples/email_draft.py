"""An email draft as a typed object, from an agent that first looks up the address. It needs no key."""

import asyncio
import json

from pydantic import BaseModel

from midstream import Agent, GadgetError

ADDRESSES = {"billing": "invoices-4471@example.com", "support": "helpdesk-208@example.com"}


class Email(BaseModel):
    to: str
    subject: str
    body: str


def find_address(team: str) -> str:
    """Look up a team's email address.

    Args:
        team: The team's name.
    """
    for name, address in ADDRESSES.items():
        if name in team.lower():
            return address
    raise GadgetError(f"There is no such team. There are: {', '.join(ADDRESSES)}.")


def show_step(step_json: str) -> None:
    step = json.loads(step_json)
    print(f"Step {step['number']}:", [call["gadget_name"] for call in step["calls"]] or "the answer")


async def main() -> None:
    result = await Agent(gadgets=[find_address]).text_object(
        messages=[
            "Look up the billing team's address, then draft a two-line email to ask for May's invoice."
        ],
        structured_output=Email,
        on_step_finish=show_step,
        max_steps=3,
    )
    print(f"To: {result.object.to}\nSubject: {result.object.subject}\n\n{result.object.body}")


if __name__ == "__main__":
    asyncio.run(main())
