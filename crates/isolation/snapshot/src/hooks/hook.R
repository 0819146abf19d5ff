# Finds the random number generators of an R process, and defines what each copy runs. See native/r.c.

MERSENNE_TWISTER_LENGTH <- 626L

is_seed <- function(value) {
  is.integer(value) && length(value) == MERSENNE_TWISTER_LENGTH && isTRUE(value[1] %% 100L == 3L)
}

# Shiny and the packages around it keep a private seed in an environment named .globals.
private_seeds <- function(package) {
  holder <- get0(".globals", asNamespace(package), mode = "environment", inherits = FALSE)
  names <- Filter(function(name) !bindingIsActive(name, holder) && is_seed(holder[[name]]), names(holder))
  lapply(names, function(name) list(holder = holder, name = name))
}

seeds <- unlist(lapply(loadedNamespaces(), private_seeds), recursive = FALSE)

reseed <- function() {
  source <- file("/dev/urandom", "rb", raw = TRUE)
  on.exit(close(source))
  draw <- function(count) readBin(source, "integer", count)
  refill <- function(holder, name) holder[[name]][-(1:2)] <- draw(MERSENNE_TWISTER_LENGTH - 2L)
  set.seed(sum(draw(1L), na.rm = TRUE))
  if (is_seed(.GlobalEnv$.Random.seed)) refill(.GlobalEnv, ".Random.seed")
  for (seed in seeds) refill(seed$holder, seed$name)
  if (isNamespaceLoaded("dqrng")) dqrng::dqset.seed(draw(2L))
}

options(ppce.reseed = compiler::cmpfun(reseed))
# This saves each copy from an early garbage collection.
invisible(gc())
