from nodewise._base.waiting import BackOff


def test_pauses_double_up_to_the_longest_and_a_success_starts_them_anew():
    back_off = BackOff(first=60, longest=300)
    assert back_off.is_due()
    assert [back_off.fail() for _ in range(5)] == [60, 120, 240, 300, 300]
    assert not back_off.is_due() and 0 < back_off.seconds_left() <= 300
    back_off.reset()
    assert back_off.is_due() and back_off.fail() == 60
