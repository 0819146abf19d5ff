# Lints the R files that are named on the command line.

linters <- lintr::linters_with_defaults(
  line_length_linter = lintr::line_length_linter(120),
  object_name_linter = lintr::object_name_linter(c("snake_case", "SNAKE_CASE"))
)
lints <- lapply(commandArgs(trailingOnly = TRUE), lintr::lint, linters = linters)
invisible(lapply(lints, print))
quit(status = as.integer(sum(lengths(lints)) > 0))
