"""A job that resumes on another GPU puts nothing on the GPU that saved it."""

import gpu_jobs as jobs


def test_a_job_resumes_without_the_gpu_that_saved_it(simulate, tmp_path):
    folder = str(tmp_path)
    assert simulate(jobs.saving, folder, 1, 1, settings={"count": 2})[0] == 2
    steps, used = simulate(jobs.saving, folder, 2, 2, settings={"count": 3})
    assert steps == 2 and used[1] == 0 < used[2]
    assert simulate(jobs.saving, folder, 0, 3, settings={"count": 1})[0] == 2
