# BubbleRatio and MFU read the timeline of the optimus strategy, and DDP has none.
{}
