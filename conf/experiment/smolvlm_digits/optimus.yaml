llm:
  pp: 2
schedule: optimus
