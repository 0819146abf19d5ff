// It has two planted bugs: a missing ownership check and an SQL injection.
const express = require('express');
const { Pool } = require('pg');

const pool = new Pool({ connectionString: process.env.DATABASE_URL });
const app = express();
const bodies = async (...query) => (await pool.query(...query)).rows.map((row) => row.body);

app.get('/notes/:key', async (request, response) => {
  const [body] = await bodies('SELECT body FROM note WHERE id = $1', [request.params.key]);
  response.status(body ? 200 : 404).json(body);
});
app.get('/search', async (request, response) => {
  const own = 'SELECT body FROM note JOIN auth_user ON auth_user.id = patient_id WHERE username = $1';
  response.json(await bodies(`${own} AND body LIKE '%${request.query.q}%'`, [request.get('X-Remote-User')]));
});
app.listen(Number(process.env.PORT), '127.0.0.1');
