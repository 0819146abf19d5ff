// Reseeds the random number generators in each copy of a Node process. freeze/gate.rs describes the protocol.
'use strict';

const crypto = require('node:crypto');
// These functions are captured now, because some packages replace them later.
const { closeSync, existsSync, openSync, readSync, writeSync } = require('node:fs');
const vm = require('node:vm');
const threads = require('node:worker_threads');
const pools = require('./pools.cjs');

const GATE = '/dev/shm/.ppce-gate';
const DONE = Buffer.from('1');
const REJECTED = Buffer.from('R');
const readBuffer = Buffer.alloc(1);
const KEY = 'ppce:copies';

// `copies[0]` is incremented in a copy. It is shared with worker threads, because no signal reaches them.
const inherited = /** @type {SharedArrayBuffer | undefined} */ (threads.getEnvironmentData(KEY));
const copies = new Int32Array(inherited ?? new SharedArrayBuffer(8));
// The index in `copies` that a worker thread sets once it has a pool.
const WORKER_HAS_POOL = 1;
threads.setEnvironmentData(KEY, copies.buffer);

// The state of V8's generator and the caches of `randomInt` and `randomUUID` cannot be reset. Their
// replacements below bypass the cache or use this buffer, which a copy discards.
const randomWords = new Uint32Array(512);
const fill = crypto.randomFillSync;
let left = 0;
let filledInCopy = 0;

/** @returns {number} 53 random bits. */
function bits() {
  if (left === 0 || filledInCopy !== copies[0]) {
    left = randomWords.length;
    filledInCopy = copies[0];
    fill(randomWords);
  }
  left -= 2;
  return (randomWords[left] >>> 11) * 2 ** 32 + randomWords[left + 1];
}

/** @returns {number} */
function random() {
  return bits() / 2 ** 53;
}

/** @param {number} min @param {number} max @returns {number} */
function between(min, max) {
  const limit = 2 ** 53 - (2 ** 53 % (max - min));
  for (;;) {
    const drawn = bits();
    if (drawn < limit) return min + (drawn % (max - min));
  }
}

/**
 * Replaces the method `owner[name]`. The replacement gets the original function and the arguments.
 * @param {any} owner @param {string} name
 * @param {(call: (...args: any[]) => any, args: any[]) => unknown} replacement
 */
function wrap(owner, name, replacement) {
  const original = owner[name];
  if (typeof original !== 'function') return;
  owner[name] = function (/** @type {any[]} */ ...args) {
    return replacement(original.bind(this), args);
  };
}

Math.random = random;
wrap(crypto, 'randomInt', (call, args) => {
  const callback = args.find((arg) => typeof arg === 'function');
  const range = args.filter((arg) => arg !== undefined && arg !== callback);
  // Call the original, so that Node validates the arguments.
  call(...range);
  const drawn = range.length === 1 ? between(0, range[0]) : between(range[0], range[1]);
  return callback ? process.nextTick(callback, undefined, drawn) : drawn;
});
for (const name of ['randomUUID', 'randomUUIDv7']) {
  wrap(crypto, name, (call, [options]) => call({ ...options, disableEntropyCache: true }));
}
wrap(Object.getPrototypeOf(crypto.webcrypto), 'randomUUID', () => crypto.randomUUID());

/** @template T @param {T} drawn @param {any[]} range Its offset and size, if given. @returns {T} */
function trackPool(drawn, [offset, size] = []) {
  if (drawn && copies[0] === 0 && pools.note(drawn, offset, size) && !threads.isMainThread) {
    copies[WORKER_HAS_POOL] = 1;
  }
  return drawn;
}

for (const name of ['randomBytes', 'randomFill', 'randomFillSync']) {
  wrap(crypto, name, (call, args) => {
    const done = args.at(-1);
    if (typeof done !== 'function') return trackPool(call(...args), args.slice(1));
    /** @param {unknown} error @param {unknown} drawn */
    const then = (error, drawn) => done(error, trackPool(drawn, args.slice(1, -1)));
    return call(...args.slice(0, -1), then);
  });
}
wrap(Object.getPrototypeOf(crypto.webcrypto), 'getRandomValues', (call, args) => trackPool(call(...args)));

// A vm context has its own generator. Its `Math.random` is a wrapper that is created inside the context,
// so that code in the context cannot reach the outer realm through it.
/** @param {object} context @returns {object} */
function replaceRandomIn(context) {
  vm.runInContext('(draw) => { Math.random = () => draw(); }', context)(random);
  return context;
}
wrap(vm, 'createContext', (call, args) => replaceRandomIn(call(...args)));
wrap(vm.Script.prototype, 'runInNewContext', (call, [sandbox, options]) => {
  const { contextName: name, contextOrigin: origin, contextCodeGeneration: codeGeneration, microtaskMode } =
    options ?? {};
  const context = sandbox ?? {};
  return call(vm.createContext(context, { name, origin, codeGeneration, microtaskMode }), options);
});

function notifyWorkers() {
  const channel = new threads.BroadcastChannel(KEY);
  channel.postMessage(null);
  channel.close();
}

/** @returns {boolean} Whether the snapshot that has just been taken renews every pool. */
function isComplete() {
  try {
    return !pools.search();
  } catch {
    return false;
  }
}

function waitAtGate() {
  if (!existsSync(GATE)) return;
  try {
    const openssl = require(`${__dirname}/openssl.node`);
    // OpenSSL initialises itself at first use. Doing that before the snapshot saves each copy the cost.
    openssl.reseed();
    const { renew: renewPools, hasSearched } = pools.prepare();
    const gate = openSync(GATE, 'r+');
    try {
      // This empty write sends nothing, but gets the write path compiled before the snapshot.
      writeSync(gate, DONE, 0, 0);
      if (readSync(gate, readBuffer, 0, 1, null) > 0) {
        if (!hasSearched && !isComplete()) writeSync(gate, REJECTED, 0, 1);
        return;
      }
      if (!openssl.reseed()) throw new Error('OpenSSL could not be reseeded');
      Atomics.add(copies, 0, 1);
      renewPools();
      if (copies[WORKER_HAS_POOL]) notifyWorkers();
      /** @type {NodeJS.EventEmitter} */ (process).emit('ppce:copy');
      writeSync(gate, DONE, 0, 1);
    } catch (error) {
      // Log the error now, because closing the gate without a report makes ppce kill the copy.
      console.error(error);
    } finally {
      closeSync(gate);
    }
  } catch (error) {
    console.error(error);
  }
}

if (threads.isMainThread) {
  process.on('SIGURG', waitAtGate);
} else if (copies[0] === 0) {
  let isRenewed = false;
  /** @template T @param {T} result @returns {T} */
  const renew = (result) => {
    if (!isRenewed && copies[0] !== 0 && copies[WORKER_HAS_POOL]) pools.prepare().renew();
    isRenewed ||= copies[0] !== 0;
    return result;
  };
  const channel = new threads.BroadcastChannel(KEY);
  channel.onmessage = renew;
  channel.unref();
  // The workers of some thread pools wait for tasks in these calls, and never return to their event loop.
  wrap(Atomics, 'wait', (call, args) => renew(call(...args)));
  wrap(threads, 'receiveMessageOnPort', (call, args) => renew(call(...args)));
}
