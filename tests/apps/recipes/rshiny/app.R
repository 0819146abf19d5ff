library(shiny)

draw <- function() {
  private <- shiny:::withPrivateSeed(runif(1))
  c(runif = runif(1), sample = sample(1e9, 1), shiny = private, tempfile = tempfile())
}
invisible(draw())

page <- function(request) {
  if (request$QUERY_STRING == "?random") {
    return(httpResponse(content = jsonlite::toJSON(as.list(draw()), auto_unbox = TRUE)))
  }
  fluidPage(textOutput("greeting"), sliderInput("n", "Points", 1, 100, 50), tableOutput("points"))
}

shinyApp(page, function(input, output, session) {
  output$greeting <- renderText(paste0("Hello, ", session$request$HTTP_X_PPCE_USER))
  output$points <- renderTable(summary(rnorm(input$n))[])
})
