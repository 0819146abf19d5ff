// Uses node-postgres as two users in turn, and prints what each step returns. The arguments are their URLs.
const { once } = require('events');
const { Client, Pool, Query } = require('pg');

const NOTES = 'SELECT body FROM note WHERE id < $1 ORDER BY id';
const ADD = 'INSERT INTO note (patient_id, body) VALUES ($1, $2)';
const ADDED = 'DELETE FROM note WHERE id > 3 RETURNING body';

const values = (result) => result.rows.flatMap(Object.values).join(',');
const ask = async (db, ...query) => values(await db.query(...query));
const outcome = (promise) => promise.then(() => 'ok', (error) => error.code ?? error.message);

const steps = {
  async prepare({ db, key }) {
    await db.query(`SET TIME ZONE ${key}; PREPARE mine (int) AS ${NOTES}`);
    return ask(db, { name: 'named', text: `${NOTES} LIMIT ${key}`, values: [4] });
  },
  simple: async ({ db }) => (await db.query('SELECT body FROM note; SELECT 1')).map(values).join(),
  unnamed: ({ db }) => ask(db, NOTES, [4]),
  named: ({ db, key }) => ask(db, { name: 'named', text: `${NOTES} LIMIT ${key}`, values: [4] }),
  execute: ({ db }) => ask(db, 'EXECUTE mine (4)'),
  setting: ({ db }) => ask(db, 'SELECT extract(timezone_hour FROM now())'),
  refused: async ({ db, key }) => [await outcome(db.query(ADD, [3 - key, 'forged'])), await ask(db, NOTES, [9])],
  async savepoint({ db, key }) {
    await db.query('BEGIN');
    await db.query(ADD, [key, 'kept']);
    await db.query('SAVEPOINT before');
    const code = await outcome(db.query(ADD, [3 - key, 'forged']));
    await db.query('ROLLBACK TO before');
    await db.query('COMMIT');
    return [code, await ask(db, ADDED)];
  },
  // With `rows`, the driver fetches from a portal in parts, and sends Flush in place of Sync.
  async cursor({ db }) {
    const query = db.query(new Query({ text: 'SELECT patient_id FROM reading', rows: 700 }));
    const people = [];
    query.on('row', (row) => people.push(row.patient_id));
    await once(query, 'end');
    return [people.length, ...new Set(people)];
  },
  async large({ db }) {
    const sent = Buffer.alloc(3 << 20, 'large');
    return (await db.query('SELECT $1::bytea AS echo FROM note', [sent])).rows.map((row) => sent.equals(row.echo));
  },
  async pool({ url }) {
    const pool = new Pool({ connectionString: url, max: 4 });
    const answers = await Promise.all(Array.from({ length: 20 }, () => ask(pool, NOTES, [4])));
    await pool.end();
    return [...new Set(answers)];
  },
};

// Cancels a statement once a line arrives on standard input.
async function cancel({ db, url }) {
  const query = db.query(new Query('SELECT pg_sleep(600)'));
  const failed = once(query, 'error');
  await once(process.stdin, 'data');
  new Client(url).cancel(db, query);
  return [(await failed)[0].code, await ask(db, NOTES, [4])];
}

async function main() {
  const users = process.argv.slice(2).map((url, index) => ({ url, key: index + 1, db: new Client(url) }));
  await Promise.all(users.map(({ db }) => db.connect()));
  for (const [name, step] of Object.entries(steps)) {
    for (const user of users) console.log(`${user.key} ${name}: ${await step(user)}`);
  }
  console.log(`1 cancel: ${await cancel(users[0])}`);
  await Promise.all(users.map(({ db }) => db.end()));
}

main();
