from blobflow.tools.bench.soak import Usage, jobs, verdicts


def test_each_job_checks_its_records(tmp_path):
    assert [next(job) for job in jobs(tmp_path, 0.01)] == [*[512] * 6, 9, 8, 512, 512, 512, 0]


def test_warming_up_is_no_growth_but_a_leak_is():
    def met(usage_at):
        return [figure.met for figure in verdicts([usage_at(part) for part in range(10)])]

    assert met(lambda part: Usage(300 * min(part, 2), 9, 9, 9, 9)) == [True] * 5
    assert met(lambda part: Usage(4 * part, 9, 9, part // 9, 9)) == [False, True, True, False, True]
