// Each of these was tried on the default model at temperature 0, and the canvas's on RoBERTa. Try a new one before adding it.

export const STARTERS = {
  chat: [
    { title: "Code", text: "Write a Python function that checks whether a number is prime." },
    { title: "Explain", text: "Explain what a hash table is in three sentences." },
    { title: "List", text: "Give me five tips for a good night's sleep." },
    { title: "Web page", text: "Write an HTML page with a button that rolls a die and shows the result." },
  ],
  race: [
    { title: "Code", text: "Write a Python function that checks whether a number is prime." },
    { title: "Prose", text: "Explain how vaccines work in one paragraph." },
  ],
  code: [
    {
      title: "Complete",
      text: "a function from its name",
      language: "python",
      code: 'def is_palindrome(text):\n    """Whether text reads the same in both directions."""\n    ',
    },
    {
      title: "Change",
      text: "add type hints",
      language: "python",
      code: "def mean(numbers):\n    total = sum(numbers)\n    return total / len(numbers)\n",
      instruction: "Add type hints.",
    },
  ],
  canvas: [
    { title: "Places", text: "The capital of France is ___, and the capital of ___ is Rome." },
    {
      title: "Time",
      text: "The sun rises in the ___ and ___ in the west. A week has seven ___, and a ___ has twelve months.",
    },
  ],
};
