"""Five small, made-up systems, with eight everyday tasks for each.

A method with a docstring is a gadget, and is read-only if its name begins with one of `READS`.
"""

import random
from datetime import date, datetime, timedelta
from typing import Literal

from typing_extensions import TypedDict

READS = ("get_", "list_", "search_", "read_", "is_")
NAMES = ["ada", "Bo", "chen", "Dita", "émile", "Femi", "gus", "Hana"]


class Failed(Exception):
    """A call that the system turns down."""


def found(table, key):
    if key not in table:
        raise Failed(f"{key!r} was not found")
    return table[key]


class Line(TypedDict):
    sku: str
    quantity: int
    unit_price: float


class Order(TypedDict):
    id: int
    customer: str
    placed: str
    status: Literal["paid", "shipped", "cancelled"]
    currency: str
    lines: list[Line]


class OrderPage(TypedDict):
    orders: list[Order]
    next_cursor: str | None


class Product(TypedDict):
    sku: str
    name: str
    category: str
    price: float
    stock: int


class Shop:
    TASKS = (
        "Which customer has spent the most, in USD? Leave out cancelled orders.",
        "Give me a table of revenue in USD by month and product category, without cancelled orders.",
        "Find the earliest order by chen that includes SKU-3 and is not cancelled, and refund it.",
        "Restock every product with fewer than 10 in stock up to 25, and tell me what was ordered.",
        "What are the three pairs of products most often bought together?",
        "Look up orders 1003, 1007, 4040 and 1012 and give each one's status. Some may not exist.",
        "Cut the price of the two worst-selling products by units by 15%, rounded half up to whole cents.",
        "What are the mean, median and 90th percentile of order values in USD? List the orders above that.",
    )

    def __init__(self):
        draw = random.Random(1)
        names = ["Kettle", "mug", "Lamp", "desk mat", "Pen", "notebook", "Chair", "teapot"]
        self.products = [
            {
                "sku": f"SKU-{n}",
                "name": name,
                "category": draw.choice(["kitchen", "office", "home"]),
                "price": draw.randrange(300, 9000) / 100,
                "stock": draw.randrange(30),
            }
            for n, name in enumerate(names)
        ]
        self.orders = {
            id: {
                "id": id,
                "customer": draw.choice(NAMES[:5]),
                "placed": str(date(2025, 1, 1) + timedelta(draw.randrange(120))),
                "status": draw.choice(["paid", "shipped", "shipped", "cancelled"]),
                "currency": draw.choice(["USD", "USD", "EUR", "GBP"]),
                "lines": [
                    {"sku": p["sku"], "quantity": draw.randint(1, 4), "unit_price": p["price"]}
                    for p in draw.sample(self.products, draw.randint(1, 4))
                ],
            }
            for id in range(1000, 1045)
        }

    def list_orders(self, cursor: str | None = None) -> OrderPage:
        """A page of orders. `placed` is an ISO date, and prices are in the order's currency."""
        start, orders = int(cursor or 0), list(self.orders.values())
        more = start + 20 < len(orders)
        return {"orders": orders[start : start + 20], "next_cursor": str(start + 20) if more else None}

    def get_order(self, id: int) -> Order:
        """One order."""
        return found(self.orders, id)

    def list_products(self) -> list[Product]:
        """The catalogue."""
        return self.products

    def get_rate(self, currency: str) -> float:
        """What one unit of a currency is worth in USD."""
        return found({"USD": 1.0, "EUR": 1.08, "GBP": 1.27}, currency)

    def refund(self, order_id: int) -> str:
        """Refund a whole order."""
        return f"refunded {order_id}"

    def restock(self, sku: str, quantity: int) -> str:
        """Order more of a product."""
        return f"PO-{sku}-{quantity}"

    def set_price(self, sku: str, price: float) -> None:
        """Change a product's price."""


class Ticket(TypedDict):
    id: int
    title: str
    body: str
    priority: Literal["low", "normal", "urgent"]
    assignee: str | None
    tags: list[str]
    opened_at: str
    closed_at: str | None


class Helpdesk:
    TASKS = (
        "Assign each open, unassigned ticket, urgent ones first, to whoever then has the fewest open.",
        "What is each agent's average time to close, in hours? Fastest first.",
        "Mask email addresses in ticket bodies, keeping the first letter and the domain, and save them.",
        "Close open tickets that duplicate an older open one: the same title, ignoring case and punctuation.",
        "Is any of our agents on call? Checking is slow, so stop at the first, and tell me who it is.",
        "What are the five most common words of four or more letters in the titles, and the top tag?",
        "How many tickets were opened in each ISO week, and which weekday is the busiest?",
        "It is 2025-03-20T12:00:00Z. Message each agent one list of their open tickets older than 7.5 days.",
    )

    def __init__(self):
        draw = random.Random(2)
        titles = ["Cannot log in", "cannot log in!", "Invoice is wrong", "Export hangs", "EXPORT hangs..."]
        titles += ["Reset my password", "Invoice missing", "Slow search page", "Wrong export format"]
        self.tickets = []
        for id in range(1, 31):
            opened = datetime(2025, 2, 20) + timedelta(minutes=draw.randrange(36_000))
            closed = draw.random() < 0.45 and opened + timedelta(minutes=draw.randrange(30, 4000))
            contact = draw.choice(["", " Write to user.7@example.com.", " cc: ops+eu@mail.example.org"])
            self.tickets.append(
                {
                    "id": id,
                    "title": draw.choice(titles),
                    "body": f"It began on day {id}.{contact}\n",
                    "priority": draw.choice(["low", "normal", "urgent"]),
                    "assignee": draw.choice(NAMES[:4] + [None] * (0 if closed else 3)),
                    "tags": draw.sample(["billing", "auth", "bug", "ui"], draw.randint(0, 2)),
                    "opened_at": f"{opened.isoformat()}Z",
                    "closed_at": f"{closed.isoformat()}Z" if closed else None,
                }
            )

    def list_tickets(self, state: Literal["open", "closed", "all"] = "all") -> list[Ticket]:
        """Tickets. Times are like 2025-03-01T09:30:00Z."""
        return [t for t in self.tickets if state in ("all", "closed" if t["closed_at"] else "open")]

    def list_agents(self) -> list[str]:
        """The names of the support agents."""
        return NAMES[:4]

    def is_on_call(self, agent: str) -> bool:
        """Whether an agent is on call now."""
        return agent in ("Bo", "Dita")

    def update_ticket(self, id: int, assignee: str | None = None, body: str | None = None) -> None:
        """Change the fields that are given."""

    def close_ticket(self, id: int, reason: str) -> None:
        """Close a ticket."""

    def send_message(self, to: str, text: str) -> None:
        """Send an agent a message."""


class Files:
    TASKS = (
        "List the TODO and FIXME comments in the Python files, with file and line, grouped by owner.",
        "Rename the function fetch_user to load_user in all Python files. Leave fetch_users alone.",
        'Bump the minor version in the `version = "x.y.z"` line of pyproject.toml, and reset the patch.',
        'From data/sales.csv (region,rep,amount; some amounts are blank or like "$1,200.50"), write '
        "data/totals.csv with each region's total, largest first.",
        "Deep-merge config/prod.json over config/base.json, drop keys whose value is null, and save it as "
        "config/merged.json. Tell me the dotted paths that changed.",
        "logs/access.log has lines like `2025-03-01 10:00:07 GET /users/12 200 35ms`, and some junk. Give "
        "the count, 5xx rate and slowest time for each route, with numeric ids folded together.",
        "Which relative links in the Markdown files point to files that do not exist?",
        "data/people.csv (name,joined) mixes dates like 2024-03-05, 3/5/2024, 3/5/24 and 5 Mar 2024. "
        "Rewrite it with ISO dates, sorted by name regardless of case.",
    )

    def __init__(self):
        draw = random.Random(3)
        log = [
            f"2025-03-01 10:{n:02}:07 {draw.choice(['GET', 'POST'])} "
            f"{draw.choice(['/users/12', '/users/7', '/health', '/orders/3/items/9'])} "
            f"{draw.choice([200, 200, 200, 404, 500, 503])} {draw.randrange(900)}ms"
            for n in range(50)
        ]
        dates = ["2024-03-05", "3/5/2024", "11/30/23", "5 Mar 2024"] * 2
        self.files = {
            "app/users.py": "def fetch_user(id):  # TODO(ada): cache\n    return id\n\n\n"
            "def fetch_users(ids):\n    # FIXME: one query\n    return [fetch_user(i) for i in ids]\n",
            "app/main.py": "from app.users import fetch_user\n\n# TODO(Bo): flags\nprint(fetch_user(1))\n",
            "app/empty.py": "",
            "pyproject.toml": '[project]\nname = "app"\nversion = "1.9.4"\nrequires-python = ">=3.11"\n',
            "data/sales.csv": 'region,rep,amount\nnorth,ada,"$1,200.50"\nsouth,Bo,310\nnorth,chen,\n'
            'east,"Dita, Jr",99.95\nsouth,émile,"$2,000"\n',
            "data/people.csv": "name,joined\n"
            + "".join(f"{name},{day}\n" for name, day in zip(NAMES[::-1], dates, strict=True)),
            "config/base.json": '{"db": {"host": "a", "pool": {"min": 1, "max": 5}}, "debug": true}',
            "config/prod.json": '{"db": {"host": "b", "pool": {"max": 50}}, "debug": null, "cdn": ["x"]}',
            "logs/access.log": "\n".join([*log[:20], "-- restarted --", "", *log[20:]]) + "\n",
            "README.md": "See [use](docs/use.md), [old](docs/old.md#top) and [us](https://example.com).\n",
            "docs/use.md": "[Back](../README.md), [here](#here), [code](../app/gone.py), [me](./use.md)\n",
        }

    def list_files(self) -> list[str]:
        """The path of every file in the project."""
        return list(self.files)

    def read_file(self, path: str) -> str:
        """A file's text."""
        return found(self.files, path)

    def write_file(self, path: str, content: str) -> None:
        """Create or replace a file."""
        self.files[path] = content


class Person(TypedDict):
    name: str
    team: str
    manager: str | None
    salary: int
    hired: str


class Meeting(TypedDict):
    title: str
    start: str
    end: str


class Expense(TypedDict):
    id: int
    person: str
    day: str
    amount: str
    merchant: str


class Office:
    TASKS = (
        "Book the first 45 minutes between 09:00 and 17:00 on 2025-03-04 that ada, Bo and chen have free.",
        "Print the org chart as an indented tree, with the total salary under each person.",
        "Who has overlapping meetings on 2025-03-04? Show the pairs.",
        "Approve expenses under 100, unless the same person has another with the same merchant that day. "
        "Give exact totals of the approved and the held.",
        "Whose work anniversary is within 60 days after 2025-03-04, and how many years will it be?",
        "For each team, give the head count, the salary's mean and standard deviation, and the top earner.",
        "Rank people by hours in meetings from 2025-03-03 to 2025-03-07, with a text bar chart.",
        "Split the expenses of 2025-03-03 evenly among those who had any that day. Who owes whom what?",
    )

    def __init__(self):
        draw = random.Random(4)
        self.people = [
            {
                "name": name,
                "team": ["core", "sales", "design"][n % 3],
                "manager": NAMES[(n - 1) // 2] if n else None,
                "salary": draw.randrange(50, 140) * 1000,
                "hired": str(date(2016 + n, 1 + n % 5, 3 + 3 * n)),
            }
            for n, name in enumerate(NAMES)
        ]
        self.expenses = [
            {
                "id": id,
                "person": draw.choice(NAMES[:4]),
                "day": f"2025-03-0{draw.randint(3, 5)}",
                "amount": f"{draw.randrange(200, 16_000) / 100:.2f}",
                "merchant": draw.choice(["Rail", "Café", "Hotel"]),
            }
            for id in range(1, 21)
        ]

    def list_people(self) -> list[Person]:
        """Everyone. `hired` is an ISO date."""
        return self.people

    def list_meetings(self, person: str, day: str) -> list[Meeting]:
        """A person's meetings on an ISO date, in no order. Times are like 2025-03-04T09:30:00."""
        draw, meetings = random.Random(person + day), []
        for title in draw.sample(["Stand-up", "Review", "Planning", "Interview"], draw.randint(1, 4)):
            start = datetime.fromisoformat(day) + timedelta(minutes=30 * draw.randrange(18, 32))
            end = start + timedelta(minutes=draw.choice([30, 45, 90]))
            meetings.append({"title": title, "start": start.isoformat(), "end": end.isoformat()})
        return meetings

    def list_expenses(self) -> list[Expense]:
        """The expenses that wait for approval. `amount` is like "12.50"."""
        return self.expenses

    def book(self, people: list[str], start: str, end: str) -> str:
        """Book a meeting, and give its id."""
        return "meeting-1"

    def approve(self, id: int) -> None:
        """Approve an expense."""


class Service(TypedDict):
    name: str
    version: str
    depends_on: list[str]
    hosts: list[str]


class Health(TypedDict):
    ok: bool
    disk_percent: float


class Backup(TypedDict):
    id: str
    service: str
    taken: int
    bytes: int


class Servers:
    TASKS = (
        "Check the health of every host, at most three at a time. Some are unreachable: list those apart.",
        "Restart db and everything that depends on it, directly or not, dependencies first.",
        "Which services are behind their newest release? Ignore pre-releases such as 2.0.0-rc1.",
        "Keep each service's two newest backups and delete the rest. Say how much was freed, in KB/MB/GB.",
        "Find the minutes when api's latency was over twice the average of the five minutes before.",
        "Deploy web 1.10.0 host by host, trying each up to three times. Stop if a host still fails.",
        "What is each service's longest run of consecutive minutes with a latency above 100 ms?",
        "Tag every host with its services' names, sorted and comma-separated, in batches of at most four.",
    )

    def __init__(self):
        draw = random.Random(5)
        needs = {"web": ["api"], "api": ["db", "cache"], "jobs": ["db", "api"], "db": [], "cache": []}
        self.services = [
            {
                "name": name,
                "version": draw.choice(["1.2.0", "1.9.3", "1.10.0"]),
                "depends_on": others,
                "hosts": [f"host-{n}" for n in draw.sample(range(1, 12), 3)],
            }
            for name, others in needs.items()
        ]
        self.backups = [
            {
                "id": f"b{n}",
                "service": draw.choice(["db", "cache", "jobs"]),
                "taken": 1_740_000_000 + draw.randrange(2_000_000),
                "bytes": draw.randrange(10**9),
            }
            for n in range(14)
        ]
        self.deploys = 0

    def list_services(self) -> list[Service]:
        """Every service."""
        return self.services

    def get_health(self, host: str) -> Health:
        """A host's health. It fails if the host cannot be reached."""
        if (number := int(host.removeprefix("host-"))) % 4 == 0:
            raise Failed(f"{host} timed out")
        return {"ok": number % 3 > 0, "disk_percent": number * 8.5}

    def list_releases(self, service: str) -> list[str]:
        """A service's released versions, in no order."""
        return ["1.9.3", "2.0.0-rc1", "1.10.0", "1.2.0"]

    def get_latency(self, service: str) -> list[float | None]:
        """Milliseconds for each minute of the last hour, oldest first. A missing sample is null."""
        draw = random.Random(service)
        return [draw.choice([None, 40.0, 55.5, 61.25, 72.0, 110.5, 130.0, 420.0]) for _ in range(60)]

    def list_backups(self) -> list[Backup]:
        """Every backup. `taken` is a Unix time."""
        return self.backups

    def restart(self, service: str) -> None:
        """Restart a service."""

    def delete_backup(self, id: str) -> None:
        """Delete a backup for good."""

    def deploy(self, service: str, version: str, host: str) -> str:
        """Deploy to one host. It sometimes fails."""
        self.deploys += 1
        if self.deploys in (2, 3, 5):
            raise Failed("the connection was reset")
        return "deployed"

    def tag_hosts(self, tags: dict[str, str]) -> int:
        """Set the tag of each host that is named, and give how many were set."""
        return len(tags)


TASKS = [(world, task) for world in (Shop, Helpdesk, Files, Office, Servers) for task in world.TASKS]
