# The small Faster R-CNN with a budget for a laptop, which trains it on crops.
_BASE_: [laptop_budget.yaml, ../models/small_faster_rcnn.yaml]
