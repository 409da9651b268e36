"""The prompts on which speculation is measured. They are model-written, and nothing was tuned on them."""

_CHAT = [
    "Why does bread rise in the oven?",
    "I have a free weekend and no car. What could I do?",
    "Explain to a child how a rainbow forms.",
]

_EDITS = [
    """Rename the variable `acc` to `total` in this function, and give the whole function back.

```python
def weighted_mean(values, weights):
    if len(values) != len(weights):
        raise ValueError("values and weights differ in length")
    acc = 0.0
    for value, weight in zip(values, weights):
        acc += value * weight
    return acc / sum(weights)
```""",
    """Add type hints to this code.

```python
class Inventory:
    def __init__(self):
        self.counts = {}

    def add(self, name, count):
        self.counts[name] = self.counts.get(name, 0) + count

    def remove(self, name, count):
        if self.counts.get(name, 0) < count:
            raise KeyError(name)
        self.counts[name] -= count
```""",
    """This function misses the last element. Fix it and show the corrected code.

```javascript
function longestWord(words) {
  let best = "";
  for (let i = 0; i < words.length - 1; i++) {
    if (words[i].length > best.length) {
      best = words[i];
    }
  }
  return best;
}
```""",
]

_ARTICLES = [
    "The town council voted on Tuesday to close the old stone bridge to cars from March. Engineers found "
    "cracks in two of its five arches last autumn, and repairs are expected to take fourteen months. People "
    "on foot and on bicycles may still cross. Shopkeepers on the east bank fear losing trade, so the council "
    "will run a free bus by way of the ring road every twenty minutes.",
    "Researchers followed forty colonies of bumblebees through two summers. Colonies near hedges with many "
    "kinds of flower raised twice as many queens as those beside a single crop, although the crop gave more "
    "nectar in June. The difference arose in late July, when the crop had finished flowering and the hedges "
    "had not. The authors advise farmers to sow strips of plants that bloom late.",
    "At ten past two the payment service began to refuse a third of its requests. A certificate had expired "
    "on one of its three database servers, and the alert for it went to a mailbox that nobody reads. The "
    "engineer on call renewed the certificate by three o'clock. No payments were lost, but some customers "
    "had to try again. The team will now renew certificates automatically.",
]

PROMPTS = {
    "chat": _CHAT,
    "code edit": _EDITS,
    "summary": [f"Summarise this text.\n\n{article}" for article in _ARTICLES],
}

# Answers to these have little to copy from their prompts.
OPEN_PROMPTS = {
    "chat": [
        "My sourdough starter smells of nail polish. Is it ruined, and what should I change?",
        "Write a short, friendly note asking a neighbour to water my plants for a week.",
        "What are the main arguments for and against a four-day working week?",
        "Why do some birds migrate while others stay for the winter?",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, with a docstring.",
        "Write a C function that reverses a singly linked list in place.",
        "Write an SQL query that lists each customer's three most recent orders.",
        "Write a JavaScript function that debounces another function, and show how to call it.",
    ],
    "maths": [
        "A tank fills in 6 hours by one pipe and drains in 10 by another. "
        "How long does it take with both open?",
        "Solve 3x^2 - 14x + 8 = 0, and show each step.",
        "Two fair dice are thrown. What is the chance that their sum is prime? Explain.",
        "Prove by induction that the first n odd numbers add up to n squared.",
    ],
}
