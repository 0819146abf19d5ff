const js = require('@eslint/js');
const globals = require('globals');

module.exports = [
  js.configs.recommended,
  { files: ['**/*.cjs'], languageOptions: { globals: globals.node } },
  { files: ['**/assets/*.js'], languageOptions: { globals: globals.browser } },
];
