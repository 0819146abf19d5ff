"""It has two planted bugs: a missing ownership check and an SQL injection. It fills its pool as it starts."""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException
from sqlalchemy import ForeignKey, make_url, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

engine = create_async_engine(
    make_url(os.environ["DATABASE_URL"]).set(drivername=f"postgresql+{os.environ['DRIVER']}")
)


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class User(Base):
    __tablename__ = "auth_user"
    username: Mapped[str]


class Note(Base):
    __tablename__ = "note"
    patient_id: Mapped[int] = mapped_column(ForeignKey(User.id))
    body: Mapped[str]


@asynccontextmanager
async def lifespan(_):
    async with engine.connect() as first, engine.connect() as second:
        for connection in [first, second]:
            await connection.execute(text("SELECT name FROM drug"))
    yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.get("/notes/{key}")
async def note(key: int):
    async with AsyncSession(engine) as session:
        if found := await session.get(Note, key):
            return found.body
    raise HTTPException(404)


@app.get("/search")
async def search(q: str, x_remote_user: Annotated[str, Header()]):
    own = select(Note.body).join(User).where(User.username == x_remote_user)
    async with AsyncSession(engine) as session:
        return list(await session.scalars(own.where(text(f"body LIKE '%{q}%'"))))
