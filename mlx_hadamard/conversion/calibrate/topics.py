"""What the model is set to write about. It sees these, and nothing of any text that is scored."""

from itertools import chain, zip_longest


def in_turn(*kinds: list[str]) -> list[str]:
    """So that a few already hold every kind."""
    return [text for text in chain(*zip_longest(*kinds)) if text]


_PROSE = [
    "The town stands where two rivers meet, and was first recorded in",
    "Officials said on Tuesday that the plan, which",
    "She had not opened the letter. It lay on the",
    "Abstract\n\nWe report measurements of",
    "The band's third album was recorded over",
    "This agreement is made between the parties named below, who",
    "In the second half of the season, the club",
    "Patients who have these symptoms for more than",
    "After the war ended, the fleet was",
    "I bought this about a month ago, and so far",
    "The species is found in",
    "Revenue for the quarter rose, mainly because",
    "The film tells the story of",
    "Philosophers have long disagreed about whether",
    "Born into a family of merchants, he",
    "Heat the oil in a wide pan, then",
]
_CODE = [
    "import os\nimport sys\n\n\nclass",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic",
    'def parse(text):\n    """',
    "export async function",
    "use std::collections::HashMap;\n\npub",
    "package com.example.store;\n\nimport java.util.",
    "CREATE TABLE orders (\n",
    '#!/bin/sh\nset -eu\n\nif [ "',
    '<!DOCTYPE html>\n<html lang="en">\n',
    '{\n  "name": "',
    'package main\n\nimport (\n\t"',
    "## Installation\n\n```",
]
_MATHEMATICS = [
    "Theorem. Let $f$ be a continuous function on",
    "Problem: A tank holds 240 litres of water.",
    "To solve the equation $x^2 -",
    "| Year | Population | Change |\n|---|---|---|\n|",
    "Proof. Suppose that $p$ is a prime and",
    "The probability that both dice",
]
_LANGUAGES = [
    "这座城市位于长江南岸，",  # noqa: RUF001
    "El gobierno anunció ayer que",
    "Die Geschichte des Ortes beginnt im",
    "この川は山の北側から流れ、",
    "Au début du siècle dernier, la",
    "Учёные давно знали, что",
    "O projeto começou quando",
    "تقع المدينة على ساحل",
    "이 책은 한 가족의",
    "Secondo gli ultimi dati, il",
    "भारत के कई गाँवों में",
    "Pada tahun itu, pemerintah",
]
DOCUMENTS = in_turn(_PROSE[::2], _CODE, _PROSE[1::2], _LANGUAGES, _MATHEMATICS)

_CONVERSATION = [
    "Why do some bridges have gaps in the road? Explain it in detail.",
    "Write a short story about a lighthouse keeper who gets a wrong parcel.",
    "What led to the fall of the Byzantine Empire?",
    "Draft a polite email that asks my landlord to mend the heating.",
    "Compare renting and buying a home, with a table.",
    "I can't sleep before exams. What should I do?",
    "Write an encyclopedia article about a volcano of your choice.",
    "Plan three days in Lisbon for a family with two small children.",
    "How does the immune system remember an infection?",
    "Give the best arguments for and against a four-day week.",
    "Tell me about the life and work of a composer whom few people know.",
    "Write a poem about the first frost, and then explain your choices.",
]
_PROGRAMMING = [
    "Write a Python class for a cache that forgets old entries, with tests.",
    "Why does this crash?\n\nchar *s = malloc(strlen(t));\nstrcpy(s, t);",
    "Write a React component that lets the user search a long list.",
    "Write SQL that finds each customer's latest order, and explain the indexes.",
    "Implement Dijkstra's algorithm in Rust.",
    "Write a shell script that backs up a folder and keeps the last five copies.",
    "Design a REST API for a library, and give its JSON schemas.",
    "Write a pool of workers in Go that stops cleanly on an error.",
]
_REASONING = [
    "A train covers 180 km. At 15 km/h more it would take 24 minutes less. How fast is it?",
    "Prove that the square root of 6 is irrational.",
    "Three boxes are all labelled wrongly: nails, screws, mixed. How few must I open? Why?",
    "Find the integral of x^2 * ln(x), step by step.",
    "A ball is thrown at 12 m/s from a roof 20 m high. When does it land, at best?",
    "In how many ways can 8 people sit at a round table if two of them must be apart?",
    "Estimate how many bicycles a city of a million has. Think it through.",
    "Find the eigenvalues and eigenvectors of [[2, 1], [4, -1]].",
]
_FOREIGN = [
    "请介绍一下茶的历史和种类。",
    "¿Por qué cambian las estaciones del año?",
    "Wie funktioniert eine Wärmepumpe?",
    "初めて一人暮らしをする人へ助言をください。",
    "Raconte l'histoire des chemins de fer en France.",
    "Объясни, как устроена инфляция.",
    "用Python写一个合并两个有序列表的函数并解释。",
    "Como posso começar uma horta em casa?",
    "ما هي فوائد تعلم لغة جديدة؟",
    "김치를 만드는 방법을 알려 주세요.",
    "Spiega come nasce un temporale.",
    "मानसून कैसे बनता है?",
    "Hãy giải thích vì sao biển lại mặn.",
    "Jak przygotować się do rozmowy o pracę?",
    "Ay tutulması nasıl olur?",  # noqa: RUF001
    "ช่วยอธิบายวิธีออมเงินหน่อย",
]
# These are asked with `TOOLS` at hand.
ERRANDS = [
    "Will I need an umbrella in Bergen tomorrow?",
    "Find out who designed the Sydney Opera House, and save a note about it.",
    "Use Python to count the primes below ten thousand.",
    "Is it warmer in Cairo or in Lima just now?",
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": purpose,
            "parameters": {
                "type": "object",
                "properties": {argument: {"type": "string"}},
                "required": [argument],
            },
        },
    }
    for name, purpose, argument in [
        ("get_weather", "The forecast for a city", "city"),
        ("search", "Searches the web", "query"),
        ("run_python", "Runs a program", "code"),
    ]
]
QUESTIONS = in_turn(_CONVERSATION, _PROGRAMMING, _REASONING, _FOREIGN, ERRANDS)
