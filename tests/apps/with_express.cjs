const express = require('express');

const app = express();
let page;

app.get('/', (request, response) => response.send((page ??= request.get('X-Ppce-User'))));
app.get('/hello', (_, response) => require('node:fs').stat('.', () => response.send('hello')));
app.listen(Number(process.env.PORT), '127.0.0.1');
