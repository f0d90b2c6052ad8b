# This model fits on one device, but its recipe is here to show a pipeline. null leaves the choice to the strategy.
llm:
  pp: ${two_stages:${trainer.devices},${trainer.num_nodes},${.tp},${.dp}} # 2, where the devices allow that
