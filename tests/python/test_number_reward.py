"""The `number` reward compares mathematical values."""

import math_verify
import pytest

from sluice._rewards.number import final_value, is_right

SAME = [
    ("#### 42\nI checked it 2 times.", "42"),
    ("\\boxed{12} cm^2", "12"),
    ("The area is 12 cm^2.", "12"),
    ("\\boxed{12 \\text{ cm}^2}", "12"),
    ("\\boxed{12 apples}", "12"),
    ("3/5", "0.6"),
    ("so it is \\frac{3}{5}.", "0.6"),
    ("So we get $2\\sqrt{5}$", "\\sqrt{20}"),
    ("that gives 1 + \\sqrt{2} metres", "\\sqrt{2}+1"),
    ("The answer is 5. Check: 2 + 3 is 5, and 7 is not.", "5"),
    ("The answer is 2 + 3 = 5 apples", "5"),
    ("<answer> 18 eggs </answer> in 3 steps", "18"),
    ("#### 1. Add them\n3 and 4 make 7", "7"),
    ("#### Step 2\nIt is 9", "9"),
    ("First \\boxed{3}, no: \\boxed{4}", "4"),
    ("\\boxed{\\left(3, \\frac{\\pi}{2}\\right)}", "(3, \\pi/2)"),
    ("\\boxed{x = 5}", "5"),
    ("\\boxed{x^2 + 2x + 1}", "(x+1)^2"),
    ("It is 50%", "0.5"),
    ("1 1/2", "1.5"),
    ("#### 1 000", "1000"),
    ("\\boxed{4ac}", "4ac"),
    ("3rd", "3"),
    ("x = 2 + 3 = 5", "5"),
    ("**42**", "42"),
    ("3 + 4 = 7\n#### 1,200", "1200"),
    ("It costs $1200.00.", "Half of 2,400 is <<2400/2=1200>>1200\n#### 1,200"),
    ("She has $5 and gets $7, so $12 in all.", "12"),
    ("1,234,567.50", "1234567.5"),
    ("take 1,2,3", "3"),
    ("take 1234,567", "567"),
    ("take 12,3456", "3456"),
    ("a loss of -$5", "-5"),
    ("pages 10-15", "15"),
    ("x = -.50", "-0.5"),
    ("the end.5", "5"),
    ("-0.0", "0"),
    ("007", "7"),
    ("\u22125", "-5"),
    ("pages 7\u22125", "5"),
    ("-\\frac{3}{5}", "-3/5"),
    ("$-\\dfrac{3}{5}$", "-3/5"),
    ("$\\frac{-3}{5}$", "-3/5"),
    ("1-\\tfrac{3}{5}", "2/5"),
    ("-\\$5", "-5"),
    ("\\boxed{1{,}200}", "1200"),
    ("1,\\!200,\\!000", "1200000"),
    ("1\\,200", "1200"),
    ("48/2 = 24", "24"),
    ("it is 2^{-5}", "1/32"),
    ("about 3 \\times 10^{8} metres", "300000000"),
    ("at 09:05", "9:05"),
    ("1E-05", "0.00001"),
    ("5eggs", "5"),
    ("123456789012345678901", "123456789012345678901"),
]
DIFFERENT = [
    ("\\sqrt{5}", "5"),
    ("so it is \\sqrt{5}", "5"),
    ("\\boxed{12} cm^2", "2"),
    ("#### 41\nor 42", "42"),
    ("it is 3/5", "5"),
    ("\\boxed{x=2, y=3}", "x=1, y=3"),
    ("\\boxed{x^2+y^2=4}", "x+y=4"),
    ("\\boxed{4ab}", "4ac"),
    ("\\boxed{3xy}", "3"),
    ("\\boxed{3 or 4}", "4"),
    ("0.33", "1/3"),
    ("0.0000001", "0.0000002"),
    ("at 10:05", "2"),
    ("-5", "5"),
    ("123456789012345678901", "123456789012345678902"),
    ("", "0"),
    ("\\boxed{", "1"),
    ("\\boxed{\\frac{1}{}", "7"),
]


@pytest.mark.parametrize(("completion", "answer"), SAME)
def test_equal_values_are_right(completion, answer):
    assert is_right(completion, answer)


@pytest.mark.parametrize(("completion", "answer"), DIFFERENT)
def test_other_values_are_wrong(completion, answer):
    assert not is_right(completion, answer)


@pytest.mark.parametrize("text", ["", "-", ".", "none, 水"])
def test_a_text_may_have_no_value(text):
    assert final_value(text) is None


@pytest.mark.long
def test_boxed_formulas_are_judged_as_math_verify_does():
    formulas = ["\\frac{1}{2}", "0.5", "\\frac{\\sqrt{2}}{2}", "\\frac{1}{\\sqrt{2}}", "2^{10}"]
    formulas += ["1024", "\\{1, 2\\}", "\\{2, 1\\}", "[0, 1)", "2\\pi", "90^\\circ", "90", "3i + 1"]
    boxed = [f"So we get $\\boxed{{{formula}}}$." for formula in formulas]
    for answer in boxed:
        for completion in boxed:
            expected = math_verify.verify(math_verify.parse(answer), math_verify.parse(completion))
            assert is_right(completion, answer) == expected, (completion, answer)
