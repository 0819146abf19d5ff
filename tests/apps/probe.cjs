// Runs the body of each request as JavaScript, and answers with its value.
const run = (code) => new (async () => {}).constructor('require', 'kept', code)(require, kept);
const kept = {};

run(process.env.SETUP ?? '').then(() => {
  const server = require('node:http').createServer(async (request, response) => {
    const code = Buffer.concat(await request.toArray()).toString();
    response.end(JSON.stringify((await run(code)) ?? null));
  });
  server.listen(Number(process.env.PORT), '127.0.0.1');
});
