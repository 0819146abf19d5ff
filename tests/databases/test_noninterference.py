"""Rows outside a user's clearance change none of her results or errors.

Each seed gives a schema, a policy, rows and statements. A model, which shares no code with ppce, says which rows
a user may see. The owner then changes the others, and her statements must end as they did before.

Set PPCE_TEST_SEEDS to run more seeds than usual.
"""

import os
import random
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import psycopg
import pytest
from harness import until
from hospital import TUNNEL, column
from psycopg.rows import dict_row
from psycopg.sql import quote

SEEDS = range(int(os.environ.get("PPCE_TEST_SEEDS", 4)))
LEVELS = ["internal", "confidential"]
READERS = ["ann", "ben", "cat"]
NAMES = [*READERS, "dan", "eve", "fay", "gus", "hal"]
# With these, a medic's clearance has too many people for a list, and other policies apply.
CROWD = [f"p{number}" for number in range(400)]
RULES = ["self", "relation:carer", "role:medic"]
KEY_TYPES = {
    "integer": lambda number: number,
    "smallint": lambda number: -number,
    "bigint": lambda number: number * 5_000_000_000,
    "text": lambda number: f"k,'{number}",
    "uuid": lambda number: uuid.UUID(int=number),
}
KEYS = 40
WORDS = ["a", "ab", "b", "7", None]
CONFLICTS = {"23503", "23505"}


@dataclass
class Table:
    """Each has the columns id, n, t and open."""

    name: str
    key_type: str
    categories: list = field(default_factory=list)
    levels: list = field(default_factory=list)
    # For each `person` column, the table that it refers to, or None if it holds names.
    sources: dict = field(default_factory=dict)
    has_except: bool = False
    private: bool | str = False

    def key(self, number):
        return KEY_TYPES[self.key_type](number)

    def definition(self):
        columns = [f"id {self.key_type} PRIMARY KEY, n integer, t text, open boolean"]
        for name, parent in self.sources.items():
            columns.append(f"{name} {parent.key_type} REFERENCES {parent.name}" if parent else f"{name} text")
        return f"CREATE TABLE {self.name} ({', '.join(columns)})"

    def declaration(self, write):
        if self.private:
            return {"private": self.private}
        if not self.sources:
            return {"label": self.levels, "write": ["role:medic"]}
        declared = {"label": self.categories + self.levels, "person": list(self.sources), "write": write}
        return declared | ({"except": "open"} if self.has_except else {})

    def insert(self, row):
        return f"INSERT INTO {self.name} ({', '.join(row)}) VALUES ({', '.join(map(quote, row.values()))})"


@dataclass
class Model:
    """The policy, applied to a copy of the rows."""

    tables: list
    categories: dict
    users: dict
    purpose: str
    rows: dict = field(default_factory=dict)
    # The writer and the label of each private row that an instance has written, by its table and key.
    written: dict = field(default_factory=dict)

    def load(self, owner, table):
        found = owner.cursor(row_factory=dict_row).execute(f"SELECT * FROM {table.name} ORDER BY id")
        self.rows[table.name] = {row["id"]: row for row in found}

    def holds(self, user, tag):
        if tag in LEVELS:
            return LEVELS.index(tag) <= LEVELS.index(self.users[user]["level"])
        category, person = tag.split(":")
        matches = {
            "self": user == person,
            "relation:carer": self.users[person]["carer"] == user,
            "role:medic": self.users[user]["roles"] == "medic",
        }
        needs_consent = self.categories[category]["purposes"][self.purpose] == "consent"
        is_allowed = not needs_consent or self.users[person]["consents"] == self.purpose
        return is_allowed and any(matches[rule] for rule in self.categories[category]["read"])

    def people(self, table, row):
        found = set()
        for name, parent in table.sources.items():
            if row[name] is not None:
                found |= self.people(parent, self.rows[parent.name][row[name]]) if parent else {row[name]}
        return found

    def label(self, user, table, row):
        """The tags that reading a row gives the user's instance, or None if the row is hidden from her."""
        if table.name == "person" and row["name"] == user:
            return set()
        if table.private:
            writer, tags = self.written.get((table.name, row["id"]), (None, None))
            if writer != user:
                return None
        elif not table.categories or table.has_except and row["open"]:
            tags = set(table.levels)
        elif people := self.people(table, row):
            tags = {
                *table.levels,
                *(f"{category}:{name}" for category in table.categories for name in people),
            }
        else:
            return None
        return tags if all(self.holds(user, tag) for tag in tags) else None

    def visible(self, user, table):
        return [row for row in self.rows[table.name].values() if self.label(user, table, row) is not None]

    def view(self, user):
        """All that is within her clearance: the rows, whom they are about, and their labels."""
        return [
            (table.name, row, self.people(table, row), self.label(user, table, row))
            for table in self.tables
            for row in self.visible(user, table)
        ]

    def has_key_conflict(self, user, table, row):
        """Whether a key of a new row meets a hidden row, in one of the two cases that end in a refusal.

        A private row's key is taken, or the row's parent is hidden although she is cleared for its people.
        """
        taken = table.private and self.rows[table.name].get(row["id"])
        if taken and self.label(user, table, taken) is None:
            return True
        for name, parent in table.sources.items():
            target = parent and self.rows[parent.name].get(row[name])
            if target and self.label(user, parent, target) is None:
                tags = [
                    f"{category}:{who}"
                    for category in table.categories
                    for who in self.people(parent, target)
                ]
                if all(self.holds(user, tag) for tag in tags):
                    return True
        return False


@dataclass
class Statement:
    app: str
    sql: str
    # The table and the row, if it inserts one.
    inserts: tuple | None = None

    def outcome(self, db):
        try:
            with db.transaction(force_rollback=True):
                cursor = db.execute(self.sql)
                return "ok", cursor.statusmessage, Counter(map(repr, cursor))
        except psycopg.Error as error:
            assert error.sqlstate and not db.closed, f"{self.sql}: {error}"
            # The refusal of several rows gives the reason for the first, and their order may change.
            return error.sqlstate, str(error) if self.inserts or error.sqlstate != "42501" else ""


class World:
    """An installation that a seed has made up."""

    def __init__(self, hospital, seed):
        self.hospital, self.random = hospital, random.Random(seed)
        self.names = NAMES + CROWD * (seed % 3 == 2)
        self.tables = self.invent_tables()
        purpose = ["care", "research"][seed % 2]
        self.model = Model(self.tables, self.invent_categories(), self.invent_users(), purpose)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def invent_tables(self):
        def personal(name, sources):
            categories = self.pick(["medical"], ["medical"], ["medical"], ["money"], ["medical", "money"])
            levels = self.pick([], [], ["internal"], ["confidential"])
            return Table(name, self.pick(*KEY_TYPES), categories, levels, sources, self.chance(0.3))

        tables = [personal("person", {"name": None})]
        for number in range(4):
            parents = [self.pick(None, tables[0], tables[-1], *tables) for _ in range(self.pick(1, 1, 2))]
            tables.append(personal(f"t{number}", dict(zip(["p", "q"], parents, strict=False))))
        plain = Table("plain", self.pick(*KEY_TYPES), levels=self.pick([], ["internal"], ["confidential"]))
        return [
            *tables,
            plain,
            Table("memo", self.pick(*KEY_TYPES), private=self.pick(True, True, "unlabelled")),
        ]

    def invent_categories(self):
        return {
            name: {
                "read": [rule for rule in RULES if self.chance(0.8)] or ["self"],
                "purposes": {"care": "always", "research": basis},
            }
            for name, basis in [("medical", "consent"), ("money", self.pick("consent", "always"))]
        }

    def invent_users(self):
        """Ann is a medic, Ben cares for some people, and Cat has only herself."""
        return {
            name: {
                "level": self.pick(*LEVELS),
                "roles": "medic" if name == "ann" else "",
                "carer": "ben" if name != "ben" and self.chance(0.4) else "",
                "consents": "research" if self.chance(0.75) else "",
            }
            for name in self.names
        }

    def invent_row(self, table, number, n=None):
        row = {"id": table.key(number), "n": n or self.pick(*range(6), None), "t": self.pick(*WORDS)}
        row["open"] = self.pick(True, False, False, False, None)
        for name, parent in table.sources.items():
            among = list(self.model.rows[parent.name]) if parent else self.names
            row[name] = None if self.chance(0.15) else self.pick(*among or [None])
        return row

    def build(self):
        hospital, model, owner = self.hospital, self.model, self.hospital.owner
        for table in self.tables:
            owner.execute(table.definition())
            for name in table.sources:
                if table.name == "person" or self.chance(0.5):
                    owner.execute(f"CREATE {'UNIQUE' * (name == 'name')} INDEX ON {table.name} ({name})")
            numbers = self.random.sample(range(KEYS), 6 if table.private else 20)
            if CROWD[0] in self.names and table.sources:
                numbers += range(100, 100 + len(CROWD))
            rows = [self.invent_row(table, number) for number in numbers]
            if table.name == "person":
                # The last two of NAMES are left for the owner to add.
                names = self.names[:6] + self.names[8:]
                rows = [row | {"name": name} for row, name in zip(rows, names, strict=False)]
            owner.execute(";".join(map(table.insert, rows)))
            model.load(owner, table)
        declared = {table.name: table.declaration(self.pick(RULES, RULES, ["self"])) for table in self.tables}
        hospital.policy["categories"] = model.categories
        hospital.settings.update(people="person.name", tables=declared)
        lines = [",".join([name, *user.values()]) for name, user in model.users.items()]
        hospital.write().run(
            "user", "import", "-", stdin="\n".join(["name,level,roles,carer,consents", *lines])
        )
        app = {**TUNNEL, "purpose": model.purpose, "mixes_people": self.chance(0.7)}
        hospital.apply({"app": app, "narrow": app, "desk": TUNNEL}).start("serve")
        for user in READERS:
            hospital.renew_token(user)
            self.write_drafts(user)
        model.load(owner, self.tables[-1])

    def write_drafts(self, user):
        """Writes private rows from an app whose purpose needs no consent, under a label that rises."""
        table, db = self.tables[-1], self.hospital.session(user, "desk")
        for source in self.random.sample(self.tables[:-1], 3):
            row = self.invent_row(table, KEYS + len(self.model.written))
            db.execute(table.insert(row))
            tags = set(self.hospital.tags(user, "desk")) if table.private is True else set()
            self.model.written[table.name, row["id"]] = user, tags
            db.execute(f"SELECT * FROM {source.name} WHERE n < 3")

    def disturb(self, user, poison):
        """As the owner, makes random changes that leave the user's view as it is. Counts them by kind."""
        owner, model = self.hospital.owner, self.model
        view, made = model.view(user), Counter()
        for _ in range(60):
            table = self.pick(*self.tables)
            row = self.invent_row(table, self.random.randrange(KEYS), poison if self.chance(0.6) else None)
            hidden = [
                key for key, old in model.rows[table.name].items() if model.label(user, table, old) is None
            ]
            where = f"WHERE id = {quote(self.pick(*hidden or [None]))}"
            changed = self.pick(*(name for name in row if name not in ["id", "name", "n"]))
            if table.name == "person":
                row["name"] = self.pick(*NAMES)
            sql = self.pick(
                table.insert(row),
                f"UPDATE {table.name} SET n = {poison}, {changed} = {quote(row[changed])} {where}",
                f"DELETE FROM {table.name} {where}",
            )
            before = dict(model.rows)
            with suppress(psycopg.IntegrityError), owner.transaction():
                count = owner.execute(sql).rowcount
                model.load(owner, table)
                if model.view(user) != view:
                    model.rows = before
                    raise psycopg.Rollback
                made[sql.split()[0]] += count
        # The planner now knows the hidden values too.
        owner.execute("ANALYZE " + ", ".join(table.name for table in self.tables))
        until(lambda: not column(owner, "SELECT key FROM ppce_rls.links WHERE user_id IS NULL"))
        return made


class Statements:
    """Makes up one user's statements. Only hidden rows will have `poison` in the column n."""

    def __init__(self, world, poison):
        self.world, self.pick, self.poison = world, world.pick, poison

    def key(self, table):
        return quote(table.key(self.world.random.randrange(KEYS)))

    def trap(self, row, value):
        """An integer expression that fails where n has this value."""
        return self.pick(
            f"100 / ({row}.n - {value})",
            f"(CASE {row}.n WHEN {value} THEN 'found ' || {row}.n ELSE '1' END)::integer",
            f"ln(abs({row}.n - {value}))::integer",
            f"2147483647 + ({row}.n = {value})::integer",
        )

    def condition(self, table, row, tables, depth=2):
        number = self.pick(*range(6), self.poison)
        simple = [
            f"{row}.n {self.pick('=', '<', '>=', '<>')} {number}",
            f"{row}.t LIKE '{self.pick('a%', '%b', '_')}'",
            f"{row}.id {self.pick('=', '<', '>')} {self.key(table)}",
            f"{row}.{self.pick('t', 'open', *table.sources)} IS {self.pick('', 'NOT ')}NULL",
            f"{self.trap(row, self.poison)} <> 0",
        ]
        if depth == 0 or self.world.chance(0.4):
            return self.pick(*simple)
        other, inner = self.pick(*tables), f"s{depth}"
        source = f"FROM {other.name} AS {inner} WHERE {self.condition(other, inner, tables, depth - 1)}"
        return self.pick(
            f"({self.pick(*simple)} {self.pick('AND', 'OR')} {self.condition(table, row, tables, depth - 1)})",
            f"{self.pick('', 'NOT ')}EXISTS (SELECT {source} AND {self.link(table, row, other, inner)})",
            f"{row}.n {self.pick('IN', 'NOT IN', '>= ALL')} (SELECT {inner}.n {source})",
            f"{row}.n < (SELECT {self.pick('count', 'avg', 'max')}({inner}.n) {source})",
        )

    def link(self, one, a, other, b):
        keys = [f"{a}.{name} = {b}.id" for name, parent in one.sources.items() if parent is other]
        keys += [f"{b}.{name} = {a}.id" for name, parent in other.sources.items() if parent is one]
        return self.pick(*keys or [f"{a}.n = {b}.n AND {a}.t = {b}.t"])

    def read(self, tables):
        one = self.pick(*tables)
        other = self.pick(*tables, *filter(None, one.sources.values()))
        where, also = self.condition(one, "a", tables), self.condition(other, "b", tables, 1)
        first, second = f"FROM {one.name} AS a WHERE {where}", f"FROM {other.name} AS b WHERE {also}"
        link, trap = self.link(one, "a", other, "b"), self.trap("a", self.poison)
        join = f"FROM {one.name} AS a {self.pick('', 'LEFT', 'FULL')} JOIN {other.name} AS b ON {link}"
        return self.pick(
            f"SELECT a.*, {trap} {first}",
            f"SELECT a.* {first} ORDER BY n DESC, id LIMIT 3 OFFSET {self.pick(0, 1)}",
            f"SELECT a.id, b.* {join} WHERE {where}",
            f"SELECT b.t, count(*), sum({trap}) {join} GROUP BY ROLLUP (b.t) HAVING count(*) > 1",
            f"SELECT count(*), min(n), max(n), count(DISTINCT t), array_agg(id ORDER BY id) {first}",
            f"SELECT id, rank() OVER (ORDER BY n), lag(t) OVER (ORDER BY id), sum(n) OVER (PARTITION BY t) {first}",
            f"SELECT n, t {first} {self.pick('UNION', 'INTERSECT', 'EXCEPT ALL')} SELECT n, t {second}",
            f"WITH c AS {self.pick('', 'MATERIALIZED')} (SELECT b.* {second}) "
            f"SELECT id, (SELECT count(*) FROM c AS b WHERE {link}) {first}",
            f"SELECT a.id, c.* FROM {one.name} AS a, LATERAL (SELECT max(b.n) {second} AND {link}) AS c",
            f"WITH RECURSIVE c (n) AS (SELECT 0 UNION SELECT a.n + 1 FROM c, {one.name} AS a WHERE a.n >= c.n) TABLE c",
            # Whether a join evaluates a visible row depends on the plan, so only a plain scan has such a trap.
            f"SELECT id FROM {one.name} AS a WHERE {self.trap('a', self.pick(*range(6)))} <> 0",
        )

    def write(self, app, tables):
        table = self.pick(*tables)
        where = f"WHERE {self.condition(table, 'a', tables, 1)} RETURNING a.*"
        row = self.world.invent_row(table, self.world.random.randrange(2 * KEYS)) | {"open": False}
        for name, parent in table.sources.items():
            if parent and self.world.chance(0.2):
                row[name] = parent.key(self.world.random.randrange(KEYS))
        update = f"UPDATE {table.name} AS a SET t = ({self.trap('a', self.poison)})::text, n = n + 1 {where}"
        return self.pick(
            Statement(app, update),
            Statement(app, f"WITH c AS ({update}) SELECT count(*), sum(n) FROM c"),
            Statement(app, f"DELETE FROM {table.name} AS a {where}"),
            Statement(app, f"{table.insert(row)} RETURNING *", (table, row)),
            Statement(app, f"{table.insert(row)} RETURNING *", (table, row)),
        )


def check_view(world, user, app, db, tables):
    """She sees the model's rows, and the instance's label covers them as she reads them."""
    model = world.model
    for table in tables:
        visible = model.visible(user, table)
        some = [row for row in visible if row["n"] == 1]
        for where, expected in [("n = 1", some), ("true", visible)]:
            sql = f"SELECT * FROM {table.name} WHERE {where} ORDER BY id"
            assert db.cursor(row_factory=dict_row).execute(sql).fetchall() == expected, (user, sql)
            tags = set(world.hospital.tags(user, app))
            assert all(model.label(user, table, row) <= tags for row in expected), (user, sql, tags)
    assert all(model.holds(user, tag) for tag in tags), (user, tags)


def check_user(world, user, poison):
    """Returns how often each kind of change and each kind of outcome has occurred."""
    # Most writes are refused once an instance has read every table, so a second instance keeps to one.
    tables = {
        "app": world.random.sample(world.tables, len(world.tables)),
        "narrow": [world.pick(*world.tables[1:])],
    }
    sessions = {
        app: world.hospital.session(user, app, prepare_threshold=world.pick(0, None)) for app in tables
    }
    invent = Statements(world, poison)
    writes = [invent.write(app, tables[app]) for app in tables for _ in range(15)]
    statements = writes + [Statement("app", invent.read(world.tables)) for _ in range(40)]

    def run(statements):
        for app, db in sessions.items():
            check_view(world, user, app, db, tables[app])
        return [
            None
            if statement.inserts and world.model.has_key_conflict(user, *statement.inserts)
            else statement.outcome(sessions[statement.app])
            for statement in statements
        ]

    # A write depends on the label, so both rounds start with all the tags that the statements add.
    run(writes)
    before = run(statements)
    counts = world.disturb(user, poison)
    for statement, old, new in zip(statements, before, run(statements), strict=True):
        if old and new and not CONFLICTS & {old[0], new[0]}:
            assert old == new, f"{user}: {statement.sql}"
            assert old[0] in ["ok", "42501"] or old[0].startswith("22"), f"{statement.sql}: {old}"
            if old[0] != "ok":
                counts["refused" if old[0] == "42501" else "failed"] += 1
            elif old[2]:
                counts["wrote" if statement in writes else "read"] += 1
    return counts


@pytest.mark.parametrize("seed", SEEDS)
def test_hidden_rows_change_no_result_and_no_error(hospital, seed):
    world = World(hospital, seed)
    world.build()
    counts = sum((check_user(world, user, 100 + number) for number, user in enumerate(READERS)), Counter())
    assert {"INSERT", "UPDATE", "DELETE", "read", "wrote", "refused"} <= set(counts)
