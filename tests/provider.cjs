// The npm package oidc-provider, on loopback, with a route by which a test steers it.
'use strict';

const crypto = require('node:crypto');
const http = require('node:http');
const { text } = require('node:stream/consumers');

const state = { accounts: {}, next: null, back: 'http://localhost', life: 300, failing: null, refreshes: 0, delay: 0, key: 'rsa', standard: false };
let keys = [];
let serve;

function configure(Provider, issuer) {
  const kind = state.key === 'rsa' ? ['rsa', { modulusLength: 2048 }] : ['ec', { namedCurve: 'P-256' }];
  const alg = state.key === 'rsa' ? 'RS256' : 'ES256';
  keys = [{ ...crypto.generateKeyPairSync(...kind).privateKey.export({ format: 'jwk' }), kid: crypto.randomUUID() }];
  const client = { client_secret: 'a secret: 100%', id_token_signed_response_alg: alg };
  const provider = new Provider(issuer, {
    jwks: { keys },
    cookies: { keys: ['for tests'] },
    clients: [
      {
        ...client,
        client_id: 'ppce',
        redirect_uris: [`${state.back}/login/callback`],
        post_logout_redirect_uris: [`${state.back}/logout/done`],
        grant_types: ['authorization_code', 'refresh_token'],
      },
      { ...client, client_id: 'robot', redirect_uris: [], response_types: [], grant_types: ['client_credentials'] },
    ],
    claims: { openid: ['sub'], profile: ['preferred_username', 'groups', 'realm', 'trains'], email: ['email', 'email_verified'] },
    findAccount: (_, sub) => state.accounts[sub] && { accountId: sub, claims: () => ({ sub, ...state.accounts[sub] }) },
    extraTokenClaims: () => state.accounts.robot,
    ...(state.standard ? {} : { issueRefreshToken: () => true }),
    rotateRefreshToken: true,
    pkce: { required: () => true },
    ttl: { AccessToken: () => state.life, ClientCredentials: () => state.life, IdToken: 300, RefreshToken: 3600, Interaction: 600, Session: 3600, Grant: 3600 },
    features: {
      devInteractions: { enabled: false },
      clientCredentials: { enabled: true },
      rpInitiatedLogout: {
        logoutSource: (context, form) => {
          context.body = `${form}<button form="op.logoutForm" name="logout" value="yes">Leave</button>`;
        },
      },
      resourceIndicators: {
        getResourceServerInfo: (_, audience) => ({ scope: '', audience, accessTokenFormat: 'jwt', jwt: { sign: { alg } } }),
      },
    },
  });
  provider.on('grant.success', (context) => {
    state.refreshes += Number(context.oidc.params.grant_type === 'refresh_token');
  });
  const rest = provider.callback();
  serve = async (request, response) => {
    if (!request.url.startsWith('/interaction/')) return rest(request, response);
    if (!state.next) return provider.interactionFinished(request, response, { error: 'access_denied' });
    const grant = new provider.Grant({ accountId: state.next, clientId: 'ppce' });
    grant.addOIDCScope('openid profile email offline_access');
    const result = { login: { accountId: state.next }, consent: { grantId: await grant.save() } };
    return provider.interactionFinished(request, response, result);
  };
}

import(process.argv[2]).then(({ Provider }) => {
  const issuer = `http://127.0.0.1:${process.argv[3]}`;
  configure(Provider, issuer);
  http
    .createServer(async (request, response) => {
      if (request.url === '/steer') {
        const change = JSON.parse(await text(request));
        Object.assign(state, change);
        if (change.back || change.key) configure(Provider, issuer);
        response.end(JSON.stringify(state));
      } else if (state.delay && request.url === '/token') {
        setTimeout(() => serve(request, response), state.delay);
      } else if (state.failing) {
        response.writeHead(state.failing).end();
      } else {
        await serve(request, response);
      }
    })
    .listen(Number(process.argv[3]), '127.0.0.1');
});
