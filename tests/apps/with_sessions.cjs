const express = require('express');
const session = require('express-session');
const { nanoid } = require('nanoid3');

const app = express();
app.use(session({ secret: 'for tests only', genid: () => nanoid(), resave: false, saveUninitialized: true }));
app.get('/', (_, response) => response.send('hello'));
app.listen(Number(process.env.PORT), '127.0.0.1');
