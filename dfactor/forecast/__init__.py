"""Calendars, the forecaster, backtests and the scheduled job."""
