"""The habits of public Lightning scripts, rewritten with tiny models in 32 bits.

Each has ``main(strategy)``, which trains on two ranks, writes into the working directory and returns the trainer.
"""
